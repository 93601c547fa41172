"""The operations that a file lists among its layers to say how a mask is computed.

They are applied to symbolic tensors, so nothing runs. recorder.masks reads their meaning.
"""

from collections.abc import Callable
from typing import Any

from nntr.errors import require
from recorder.files.description import Entry, plain
from recorder.files.nodes import SavedCall, SavedTensor, flattened
from recorder.framework import keras

ops = keras.ops
# By the name of the class in Keras 3, or of the function in a TFOpLambda of Keras 2.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "NotEqual": ops.not_equal,
    "Any": ops.any,
    "LogicalOr": ops.logical_or,
    "ExpandDims": ops.expand_dims,
    "Squeeze": ops.squeeze,
    "BroadcastTo": ops.broadcast_to,
    "Concatenate": ops.concatenate,
    "ZerosLike": ops.zeros_like,
    "OnesLike": ops.ones_like,
    "Cast": ops.cast,
    "ConvertToTensor": lambda x, dtype=None, sparse=None, ragged=None: ops.cast(x, dtype or "bool"),
    "math.not_equal": lambda x, y: ops.not_equal(x, y),
    "__operators__.ne": lambda x, other: ops.not_equal(x, other),
    "math.logical_or": lambda x, y: ops.logical_or(x, y),
    "math.reduce_any": ops.any,
}
_NAMED_LIKE_LAYERS = ("Add", "Softmax")  # unlike those layers, the operations know no masks


def operation_name(entry: Entry) -> str:
    """Empty for a layer."""
    if entry["class_name"] in ("TFOpLambda", "SlicingOpLambda"):
        return str(entry["config"]["function"])
    # In an .h5 file no module is named, but only a layer says whether it is trainable.
    bare = "module" not in entry and "trainable" not in entry["config"]
    # These are spellings in files, which stay whatever the installed Keras calls its modules.
    stock = str(entry.get("module")).startswith(("keras.src.ops", "keras.ops"))
    name = str(entry["class_name"])
    return name if stock or (bare and name in (*_FUNCTIONS, *_NAMED_LIKE_LAYERS)) else ""


class Operation:
    def __init__(self, entry: Entry) -> None:
        name = operation_name(entry)
        require(name in _FUNCTIONS, f"the operation {name}")
        self.function = _FUNCTIONS[name]
        # Keras 2 keeps an operation's options in its calls; its config is that of any layer.
        idle = ("name", "function", "trainable", "dtype") if "." in name else ("name",)
        self.options = {k: plain(v) for k, v in entry["config"].items() if k not in idle}
        if name not in ("Cast", "ConvertToTensor", "ZerosLike", "OnesLike"):
            self.options.pop("dtype", None)  # a dtype policy, which only layers obey

    def apply(self, call: SavedCall, tensor: Callable[[SavedTensor], Any]) -> list[Any]:
        """`tensor` looks a SavedTensor up."""

        def resolved(value: Any) -> Any:
            if isinstance(value, list):
                return [resolved(item) for item in value]
            return tensor(value) if isinstance(value, SavedTensor) else value

        keywords = self.options | {k: v for k, v in call.keywords.items() if k != "name"}
        values = flattened([call.arguments, keywords])
        simple = all(isinstance(value, SavedTensor | int | float | str | None) for value in values)
        require(simple and any(call.tensors()), "a call on a constant is not implemented")
        keywords = {key: resolved(value) for key, value in keywords.items()}
        return [self.function(*resolved(call.arguments), **keywords)]
