"""A saved architecture as a tree of parts: its layers, and the calls that join them."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from nntr import limits
from nntr.errors import located, require
from recorder.files.description import (
    INPUT_KEYS,
    MODEL_KEYS,
    MODELS,
    Entry,
    class_name,
    dtype_name,
    plain,
    unknown_entry_keys,
    unknown_keys,
)
from recorder.files.nodes import (
    SavedCall,
    SavedTensor,
    layer_call,
    parsed,
    saved_call,
    saved_tensors,
)
from recorder.files.objects import Factory
from recorder.files.operations import Operation, operation_name

# Keras 2 ends the branch that computes an extra loss or metric with one of these.
_BRANCH_ENDS = ("AddLoss", "AddMetric")


class Listed(NamedTuple):
    """An entry among a model's layers, whether or not it is rebuilt."""

    name: str
    kind: str


class Part:
    """A layer, an operation, a model input, a model of parts, or a TimeDistributed model."""

    def __init__(self, name: str, entry: Entry, factory: Factory) -> None:
        self.name, self.kind = name, class_name(entry)
        self.calls: list[SavedCall] = []
        self.parts: dict[str, Part] = {}
        self.listed: list[Listed] = []  # the parts, and the branches for a loss or a metric
        self.branch_tensors: list[SavedTensor] = []  # those that these branches read
        self.wrapped: Part | None = None  # the model in a TimeDistributed
        self.layer: Any = None
        self.operation: Operation | None = None
        self.shape: Any = None  # of its input, if it says
        self.dtype = "float32"  # of a model input
        self.trainable = True  # a model's own flag; each of its layers has one too
        factory.refuse(name, unknown_entry_keys(entry))
        with factory.refusing(name):
            if self.kind in MODELS:
                self._read_model(entry, factory)
            elif self.kind == "InputLayer":
                self._read_input(entry, factory)
            elif operation_name(entry):
                self.operation = Operation(entry, factory.train)
            elif _wraps_model(entry) and not factory.train:
                self._read_wrapper(entry, factory)
            else:
                self.shape = factory.options(entry).get("batch_shape")
                self.layer = factory.layer(entry)
            self.calls = [saved_call(node) for node in entry.get("inbound_nodes", ())]
            if self.parts or (factory.train and not self.operation):
                for call in self.calls:
                    layer_call(call)

    @property
    def whole_numbers(self) -> bool:
        return self.dtype == "int32"

    def inner(self) -> list["Part"]:
        return [self.wrapped] if self.wrapped else list(self.parts.values())

    def leaves(self) -> Iterator[Any]:
        if self.layer is not None:
            yield self.layer
        for part in self.inner():
            yield from part.leaves()

    def models(self) -> Iterator["Part"]:
        """This model and all that are nested in it."""
        if self.parts:
            yield self
        for part in self.inner():
            yield from part.models()

    def _read_input(self, entry: Entry, factory: Factory) -> None:
        options = factory.options(entry)
        factory.refuse(self.name, unknown_keys(options, INPUT_KEYS))
        dtype = dtype_name(options.get("dtype"))
        self.shape = options.get("batch_shape")
        if dtype.startswith(("int", "uint")):
            self.dtype = "int32"
        elif dtype == "bool" and not factory.train:  # an attention mask
            self.dtype = dtype
        else:
            require(dtype in ("float32", "float64"), f"dtype={dtype}")

    def _read_wrapper(self, entry: Entry, factory: Factory) -> None:
        config = entry["config"]
        factory.refuse(self.name, factory.wrapper_problems(entry))
        self.trainable = config.get("trainable") is not False
        self.shape = plain(config.get("batch_input_shape"))
        self.wrapped = Part(entry_name(config["layer"]) or self.name, config["layer"], factory)

    def _read_model(self, entry: Entry, factory: Factory) -> None:
        saved = entry["config"]
        config = saved if isinstance(saved, dict) else {"layers": saved}
        factory.refuse(self.name, unknown_keys(config, MODEL_KEYS))
        factory.refuse(self.name, factory.dtype_problems(config.get("dtype")))
        require(factory.first_of_its_id(entry), "a model that two other models share")
        self.trainable = config.get("trainable") is not False

        listed = config["layers"]
        limits.within(limits.LAYERS, len(listed), "layers")
        entries = {entry_name(each) or str(n): each for n, each in enumerate(listed)}
        require(listed and len(entries) == len(listed), "a model without distinctly named layers")
        inputs, outputs = parsed(config.get("input_layers")), parsed(config.get("output_layers"))
        self.inputs, self.outputs = list(saved_tensors(inputs)), list(saved_tensors(outputs))
        self.input_names, self.output_names = _names(inputs), _names(outputs)
        self.listed = [Listed(name, str(each["class_name"])) for name, each in entries.items()]
        if self.kind != "Sequential":
            used = _connected(entries, self.inputs + self.outputs, factory)
            self.needed = _upstream(entries, [y.layer for y in self.outputs])
            if not factory.train:
                self.branch_tensors = _read_by(entries[name] for name in entries.keys() - used)
            entries = used
        self.parts = {name: Part(name, each, factory) for name, each in entries.items()}
        if factory.version.major > 2:
            self.outputs = list(map(self._counted_as_in_calls, self.outputs))

        built = (entry.get("build_config") or {}).get("input_shape")
        first = next(iter(self.parts.values()))
        self.shape = first.shape or plain(config.get("build_input_shape")) or plain(built)

    def _counted_as_in_calls(self, y: SavedTensor) -> SavedTensor:
        """Keras 3 counts a functional model's calls from 1 among the outputs, elsewhere from 0."""
        return y._replace(call=y.call - 1) if self.parts[y.layer].kind == "Functional" else y


def entry_name(entry: Entry) -> str:
    config = entry["config"] if isinstance(entry["config"], dict) else {}
    return str(entry.get("name") or config.get("name") or "")


def _wraps_model(entry: Entry) -> bool:
    if class_name(entry) != "TimeDistributed":
        return False
    inner = entry["config"]["layer"]
    return class_name(inner) in MODELS or _wraps_model(inner)


def _names(tensors: Any) -> list[str]:
    """What losses and data call a model's inputs or outputs: their keys, or else their layers."""
    return (
        sorted(tensors) if isinstance(tensors, dict) else [x.layer for x in saved_tensors(tensors)]
    )


def _connected(
    entries: dict[str, Entry], ends: list[SavedTensor], factory: Factory
) -> dict[str, Entry]:
    """The entries that the outputs need. Of the others, only a metric's operations are harmless.

    At inference, so is all that computes a loss or a metric: it is never constructed.
    """
    used = _upstream(entries, [end.layer for end in ends])
    branch_ends = [name for name, each in entries.items() if each["class_name"] in _BRANCH_ENDS]
    branches = _upstream(entries, branch_ends)
    for name, entry in entries.items():
        if entry["class_name"] == "AddLoss" and factory.train:
            factory.refuse(name, ["a loss from model.add_loss"])
        elif name not in used and name not in branch_ends:
            harmless = name in branches and (operation_name(entry) or not factory.train)
            factory.refuse(
                name, [] if harmless else [f"a {class_name(entry)} that feeds no output"]
            )
    return {name: entry for name, entry in entries.items() if name in used}


def _upstream(entries: dict[str, Entry], ends: list[str]) -> set[str]:
    """These layers and all that feed them."""
    found: set[str] = set()
    names = list(ends)
    while names:
        name = names.pop()
        if name not in found:
            found.add(name)
            # Keras 2 writes this for some models that two other models share.
            require(name in entries, f"a call on {name}, which is not among the model's layers")
            with located(name):
                names += [x.layer for x in _read_by([entries[name]])]
    return found


def _read_by(entries: Iterable[Entry]) -> list[SavedTensor]:
    calls = [saved_call(node) for entry in entries for node in entry.get("inbound_nodes", ())]
    return [x for call in calls for x in call.tensors()]
