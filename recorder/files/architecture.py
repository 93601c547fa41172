"""From a saved architecture to a Keras model: first every layer, then the calls that join them."""

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

from nntr import limits
from nntr.errors import InputError, located, require
from recorder.calls import TENSOR_KEYWORDS
from recorder.files.objects import Factory, class_name, plain
from recorder.framework import keras
from recorder.translate.context import keras_errors

_MODELS = ("Sequential", "Functional", "Model")
# Keras 3 saves how it computed each implicit mask, as operations among the layers.
_MASK_OPERATIONS = {
    "NotEqual", "Any", "All", "LogicalOr", "LogicalAnd", "ExpandDims", "Squeeze", "BroadcastTo",
    "Concatenate", "ZerosLike", "OnesLike", "Cast", "ConvertToTensor",
}  # fmt: skip


class Reference(NamedTuple):
    layer: str
    call: int
    output: int


class SavedCall(NamedTuple):
    inputs: list[Reference]  # x, then any states
    names: list[str]  # of the inputs, if they came as a dict
    masks: list[Reference]
    keywords: dict[str, Any]


class Part:
    """A layer, a model input, or a model of further parts."""

    def __init__(self, entry: dict[str, Any], factory: Factory) -> None:
        self.kind, config = class_name(entry), entry["config"]
        self.calls = [_saved_call(node) for node in entry.get("inbound_nodes", ())]
        self.parts: dict[str, Part] = {}
        self.layer: Any = None
        self.shape: Any = None  # of its input, if it says
        self.whole_numbers = False
        if self.kind in _MODELS:
            self._read_model(config if isinstance(config, dict) else {"layers": config}, factory)
            self.shape = self.shape or plain((entry.get("build_config") or {}).get("input_shape"))
            return
        self.shape = factory.options(entry).get("batch_shape")
        self.whole_numbers = self.kind == "InputLayer" and "int" in str(config.get("dtype"))
        if self.kind != "InputLayer":
            self.layer = factory.layer(entry)

    def _read_model(self, config: dict[str, Any], factory: Factory) -> None:
        listed = config["layers"]
        limits.within(limits.LAYERS, len(listed), "layers")
        entries = {
            str(e.get("name") or _config(e).get("name") or n): e for n, e in enumerate(listed)
        }
        require(listed and len(entries) == len(listed), "the model's layers need distinct names")
        self.inputs = list(_references(config.get("input_layers")))
        self.outputs = list(_references(config.get("output_layers")))
        self.input_names = _names(config.get("input_layers"))
        self.output_names = _names(config.get("output_layers"))
        if self.kind != "Sequential":
            used = _upstream(entries, [y.layer for y in self.outputs + self.inputs], masks=False)
            factory.refused += _explicit_masks(entries, used)
            entries = {name: entry for name, entry in entries.items() if name in used}
        self.parts = {name: Part(entry, factory) for name, entry in entries.items()}
        if config.get("trainable") is False:
            for leaf in self.leaves():
                leaf.trainable = False
        first = next(iter(self.parts.values()))
        self.shape = first.shape or plain(config.get("build_input_shape"))

    def leaves(self) -> Iterator[Any]:
        if self.layer is not None:
            yield self.layer
        for part in self.parts.values():
            yield from part.leaves()

    def tensors(self, stored_values: int, data_shape: Any) -> tuple[list[Any], list[Any]]:
        """The model's inputs and outputs. Nested models' layers are called in place."""
        if self.kind == "Sequential":
            name, first = next(iter(self.parts.items()))
            require(self.shape or data_shape, "does not say what shape its input has; give --data")
            inputs = [
                first._input(
                    name if first.kind == "InputLayer" else "input", self.shape or data_shape
                )
            ]
            self.input_names, self.output_names = [inputs[0].name], [next(reversed(self.parts))]
        else:
            inputs = [
                self.parts[x.layer]._input(x.layer, self.parts[x.layer].shape) for x in self.inputs
            ]
        return inputs, self._apply(inputs, {}, stored_values)

    def _input(self, name: str, shape: Any) -> Any:
        dtype = "int32" if self.whole_numbers else "float32"
        return keras.Input(batch_shape=shape, dtype=dtype, name=name.replace("/", "_"))

    def _apply(self, tensors: list[Any], keywords: dict[str, Any], stored_values: int) -> list[Any]:
        if self.kind == "InputLayer":
            return tensors
        if self.layer is not None:
            with located(self.layer.name), keras_errors():
                return _call(self.layer, tensors, keywords, stored_values)
        if self.kind == "Sequential":
            for part in self.parts.values():
                tensors = part._apply(tensors, keywords, stored_values)
            return tensors

        # Some versions count a nested model's calls from 1, because building it was its first.
        wanted = [x for part in self.parts.values() for call in part.calls for x in call.inputs]
        first_call: dict[str, int] = {}
        for x in sorted(wanted + self.outputs, reverse=True):
            first_call[x.layer] = x.call if self.parts[x.layer].kind in _MODELS else 0
        made = {(x.layer, 0): [tensor] for x, tensor in zip(self.inputs, tensors, strict=True)}
        pending = [
            (name, first_call.get(name, 0) + n, call)
            for name, part in self.parts.items()
            for n, call in enumerate(part.calls)
        ]
        while pending:
            waiting = []
            for name, index, call in pending:
                if all(x[:2] in made for x in call.inputs):
                    given = [made[x[:2]][x.output] for x in call.inputs]
                    if call.names:
                        by_name = dict(zip(call.names, given))
                        given = [by_name[key] for key in self.parts[name].input_names]
                    made[name, index] = self.parts[name]._apply(
                        given, keywords | call.keywords, stored_values
                    )
                else:
                    waiting.append((name, index, call))
            if len(waiting) == len(pending):
                raise InputError(f"{waiting[0][0]} waits for a tensor that no layer makes")
            pending = waiting
        return [made[y[:2]][y.output] for y in self.outputs]


def _names(tensors: Any) -> list[str]:
    """What losses and data call a model's inputs or outputs: their keys, or else their layers."""
    keyed = isinstance(tensors, dict) and "class_name" not in tensors
    return sorted(tensors) if keyed else [x.layer for x in _references(tensors)]


def _config(entry: dict[str, Any]) -> dict[str, Any]:
    return entry["config"] if isinstance(entry["config"], dict) else {}


def _call(
    layer: Any, tensors: list[Any], keywords: dict[str, Any], stored_values: int
) -> list[Any]:
    inner = getattr(layer, "forward_layer", None) or getattr(layer, "layer", layer)
    inner = getattr(inner, "cell", inner)
    units = (
        getattr(inner, "units", 0)
        or getattr(inner, "filters", 0)
        or getattr(inner, "output_dim", 0)
    )
    rows = getattr(inner, "input_dim", 0) or (tensors[0].shape[-1] or 1) + units * hasattr(
        inner, "state_size"
    )
    fits = units * rows * prod(getattr(inner, "kernel_size", ())) <= stored_values
    require(fits or layer.built, "has more weights than the file holds")

    training = (
        {"training": False}
        if keywords.get("training") is False and hasattr(layer, "momentum")
        else {}
    )
    if isinstance(layer, keras.layers.Add | keras.layers.Concatenate):
        result = layer(tensors)
    elif hasattr(layer, "state_size") and not isinstance(layer, keras.layers.RNN):  # a cell
        result = layer(tensors[0], tensors[1:])
    else:
        result = layer(tensors[0], **{"initial_state": tensors[1:]} if tensors[1:] else training)
    return keras.tree.flatten(result)


def _references(value: Any) -> Iterator[Reference]:
    """Every tensor that a piece of JSON names, in either version's spelling."""
    value = plain(value)
    if isinstance(value, dict) and value.get("class_name") == "__keras_tensor__":
        yield Reference(*plain(value["config"]["keras_history"]))
    elif (
        isinstance(value, list)
        and len(value) in (3, 4)
        and [type(v) for v in value[:3]] == [str, int, int]
    ):
        yield Reference(*value[:3])
    elif isinstance(value, list | dict):
        # Keras flattens a dict in the order of its keys.
        for item in map(value.get, sorted(value)) if isinstance(value, dict) else value:
            yield from _references(item)


def _saved_call(node: Any) -> SavedCall:
    if isinstance(node, dict) and node.keys() == {"args", "kwargs"}:
        arguments, keywords = node["args"], dict(node["kwargs"])
    else:  # Keras 2 has the one argument alone, and repeats the keywords after each tensor in it
        arguments, first = [node], node
        while first and not (isinstance(first, list) and isinstance(first[0], str)):
            first = next(iter(first.values() if isinstance(first, dict) else first))
        keywords = dict(first[3]) if first[3:] else {}
    masks = list(_references(keywords.pop("mask", None)))
    arguments = [*arguments, *(keywords.pop(name) for name in TENSOR_KEYWORDS if name in keywords)]
    by_name = isinstance(arguments[0], dict) and "class_name" not in arguments[0]
    return SavedCall(
        list(_references(arguments)), sorted(arguments[0]) if by_name else [], masks, keywords
    )


def _upstream(entries: dict[str, Any], names: list[str], masks: bool) -> set[str]:
    """These layers and all that feed them."""
    found: set[str] = set()
    while names:
        name = names.pop()
        if name not in found:
            found.add(name)
            for call in map(_saved_call, entries[name].get("inbound_nodes", ())):
                names += [x.layer for x in call.inputs + call.masks * masks]
    return found


def _explicit_masks(entries: dict[str, Any], used: set[str]) -> Iterator[str]:
    """We derive masks as Keras does. One that the model computes in another way is refused."""
    for name in used:
        for call in map(_saved_call, entries[name].get("inbound_nodes", ())):
            if not call.masks:
                continue
            before = _upstream(entries, [x.layer for x in call.inputs], masks=False)
            makers = [
                e
                for e in map(entries.get, before)
                if e
                and (
                    e["class_name"] == "Masking"
                    or e["class_name"] in _MODELS
                    or _config(e).get("mask_zero")
                )
            ]
            extra = _upstream(entries, [x.layer for x in call.masks], masks=True) - before
            if not makers or any(entries[e]["class_name"] not in _MASK_OPERATIONS for e in extra):
                yield f"{name}: the argument mask"
