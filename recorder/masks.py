"""What a mask that is given as an argument means, read from the operations that compute it."""

from typing import Any, NamedTuple

from nntr.errors import InputError, require
from recorder.framework import keras
from recorder.keras_private import node_of, stock_operation_name

NOT_PADDING = "the argument mask, unless it is that of an earlier Embedding or Masking layer"
# Operations that change a mask's type or its last axis, but not which steps are real.
_CARRIERS = ("Any", "ExpandDims", "Squeeze", "BroadcastTo", "Cast", "ConvertToTensor")
_UNIONS = ("LogicalOr", "Concatenate")


class Padding(NamedTuple):
    """A step is padding where the tensor of this number equals `value` throughout."""

    tensor: int
    value: float


class GivenMask(NamedTuple):
    """A step is real if it is so for any of the paddings."""

    paddings: tuple[Padding, ...] = ()
    all_real: bool = False


class SameMask(keras.layers.Layer):
    """Stands where a nested model was given a mask, which must be the one its input carries."""

    def call(self, inputs: Any, mask: Any = None) -> Any:
        return inputs


def read_mask(mask: Any, numbers: dict[int, int]) -> GivenMask:
    """`numbers` holds the number of each tensor so far, by its id."""
    require(isinstance(mask, keras.KerasTensor), "a constant mask")
    require(len(mask.shape) == 2, NOT_PADDING)
    given = _real_steps(mask, numbers)
    require(given.paddings or given.all_real, NOT_PADDING)
    return given


def _real_steps(mask: Any, numbers: dict[int, int]) -> GivenMask:
    """Of a tensor (batch, time, features), a step is real if any of its features is true."""
    require(isinstance(mask, keras.KerasTensor) and len(mask.shape) in (2, 3), NOT_PADDING)
    node = node_of(mask)
    kind = stock_operation_name(node.operation)
    require(kind, NOT_PADDING)
    operands = keras.tree.flatten([node.args, node.kwargs])
    if kind in ("OnesLike", "ZerosLike"):
        return GivenMask(all_real=kind == "OnesLike")
    if kind == "NotEqual":
        x, value = operands
        require(id(x) in numbers and isinstance(value, int | float), NOT_PADDING)
        return GivenMask((Padding(numbers[id(x)], float(value)),))
    require(keras.tree.flatten(getattr(node.operation, "axis", -1)) in ([-1], [2]), NOT_PADDING)
    if kind in _CARRIERS:
        parts = operands[:1]
    elif kind in _UNIONS:
        parts = operands
    else:
        raise InputError(NOT_PADDING)
    masks = [_real_steps(part, numbers) for part in parts]
    # The batch and time axes must stay where they are.
    require(all(part.shape[1] in (None, mask.shape[1]) for part in parts), NOT_PADDING)
    if kind in ("BroadcastTo", *_UNIONS):
        require(all(len(part.shape) == len(mask.shape) for part in parts), NOT_PADDING)
    paddings = dict.fromkeys(padding for each in masks for padding in each.paddings)
    return GivenMask(tuple(paddings), any(each.all_real for each in masks))
