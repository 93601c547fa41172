"""The operations that a file lists among its layers: on tensors, or to compute a mask.

They are applied to symbolic tensors, so nothing runs. recorder.masks reads a mask's meaning.
"""

from collections.abc import Callable
from typing import Any

from nntr.errors import InputError, require
from recorder.files.description import Entry, label
from recorder.files.functions import IN_TRAINING, KERAS_2, KERAS_3
from recorder.files.nodes import SavedCall, SavedConstant, SavedTensor, parsed
from recorder.framework import Tensor, keras
from recorder.keras_private import operation_of

_KERAS_2_CLASSES = ("TFOpLambda", "SlicingOpLambda")
_NAMED_LIKE_LAYERS = ("Average",)  # an operation that we lack must not pass for the layer
_SLICE_KEYS = ("start", "stop", "step")


def operation_name(entry: Entry) -> str:
    """Empty for a layer."""
    if entry["class_name"] in _KERAS_2_CLASSES:
        return str(entry["config"]["function"])
    # In an .h5 file no module is named, but only a layer says whether it is trainable.
    bare = "module" not in entry and "trainable" not in entry["config"]
    # These are spellings in files, which stay whatever the installed Keras calls its modules.
    stock = str(entry.get("module")).startswith(("keras.src.ops", "keras.ops"))
    name = str(entry["class_name"])
    return name if stock or (bare and name in (*KERAS_3, *_NAMED_LIKE_LAYERS)) else ""


class Operation:
    def __init__(self, entry: Entry, train: bool) -> None:
        name, keras_2 = operation_name(entry), entry["class_name"] in _KERAS_2_CLASSES
        functions = KERAS_2 if keras_2 else KERAS_3
        require(name in functions and (name in IN_TRAINING or not train), f"the operation {name}")
        self.name = str(entry.get("name") or name).replace("/", "_")
        self.function, self._train = functions[name], train
        # Keras 2 keeps an operation's options in its calls; its config is that of any layer.
        idle = ("name", "function", "trainable", "dtype") if keras_2 else ("name",)
        self.options = {k: parsed(v) for k, v in entry["config"].items() if k not in idle}
        if name not in ("Cast", "ConvertToTensor", "ZerosLike", "OnesLike", "Prod", "Cumsum"):
            self.options.pop("dtype", None)  # a dtype policy, which only layers obey

    def apply(self, call: SavedCall, lookup: Callable[[SavedTensor], Tensor]) -> list[Tensor]:
        require(any(call.tensors()), "a call on a constant is not implemented")
        saved = self.options | {k: v for k, v in call.keywords.items() if k != "name"}
        keywords = {key: self._resolved(value, lookup) for key, value in saved.items()}
        made = self.function(*self._resolved(call.arguments, lookup), **keywords)
        outputs: list[Tensor] = keras.tree.flatten(made)
        if not any(outputs[0] is lookup(x) for x in call.tensors()):
            operation_of(outputs[0]).name = self.name  # as the golden will call it
        return outputs

    def _resolved(self, value: Any, lookup: Callable[[SavedTensor], Tensor]) -> Any:
        """Only tensors, numbers, names, slices and lists of them reach a function."""
        if isinstance(value, SavedTensor):
            return lookup(value)
        if isinstance(value, list):
            return [self._resolved(item, lookup) for item in value]
        if isinstance(value, SavedConstant):
            if isinstance(value.value, int | float) and not value.dtype:
                return value.value  # takes the other operand's dtype
            require(not self._train, "a call on a constant is not implemented")
            return value.tensor()
        return _index(value) if isinstance(value, dict) else value


def _index(saved: dict[str, Any]) -> Any:
    """A slice or an ellipsis. Keras 2 saves a slice's bounds without a class."""
    if saved.get("class_name") == "__ellipsis__":
        return ...
    bounds = saved["config"] if saved.get("class_name") == "__slice__" else saved
    if bounds.keys() == set(_SLICE_KEYS) and all(
        isinstance(x, int | None) for x in bounds.values()
    ):
        return slice(*(bounds[key] for key in _SLICE_KEYS))
    raise InputError(f"the argument {label(saved)} is not implemented")
