"""The tensor operations that a file may name, each as a function of its saved arguments.

Keras 3 names the operation's class. Keras 2 names the TensorFlow function in a TFOpLambda.
"""

import re
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from nntr import limits
from nntr.errors import require
from recorder.files.nodes import SavedConstant
from recorder.framework import Tensor, keras

ops = keras.ops
Function = Callable[..., Any]

# Each is called as the function of the same name is, with its options as keywords.
_AS_IN_KERAS_OPS = (
    "Add", "Subtract", "Multiply", "Divide", "TrueDivide", "Power", "Negative", "Maximum",
    "Minimum", "Matmul", "Dot", "Tensordot", "Abs", "Absolute", "Square", "Sqrt", "Rsqrt",
    "Reciprocal", "Exp", "Log", "Log1p", "Sin", "Cos", "Erf", "Sign", "Floor", "Ceil", "Round",
    "Clip", "Mean", "Sum", "Prod", "Max", "Min", "Amax", "Amin", "Std", "Var", "Cumsum",
    "Logsumexp", "Argmax", "Argmin", "Normalize", "Reshape", "Transpose", "Swapaxes", "Moveaxis",
    "ExpandDims", "Squeeze", "BroadcastTo", "Concatenate", "Stack", "Flip", "Roll", "Tile",
    "Repeat", "Take", "Tril", "Triu", "Softmax", "LogSoftmax", "Tanh", "Sigmoid", "Relu", "Relu6",
    "LeakyRelu", "Elu", "Selu", "Gelu", "Silu", "Softplus", "Softsign", "HardSigmoid", "HardSilu",
    "Equal", "NotEqual", "Greater", "GreaterEqual", "Less", "LessEqual", "Any", "All", "LogicalOr",
    "LogicalAnd", "LogicalNot", "Where", "ZerosLike", "OnesLike", "Cast", "StopGradient",
)  # fmt: skip


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower()


def _get_item(x: Tensor, key: Any) -> Tensor:
    return x[tuple(key) if isinstance(key, list) else key]


def _split(x: Tensor, indices_or_sections: Any, axis: int = 0) -> Any:
    if isinstance(indices_or_sections, int):
        limits.within(limits.LAYERS, indices_or_sections, "pieces")
    return ops.split(x, indices_or_sections, axis)


def _unstack(x: Tensor, num: int | None = None, axis: int = 0) -> Any:
    limits.within(limits.LAYERS, num or x.shape[axis] or 0, "pieces")
    return ops.unstack(x, num, axis)


def _pad(x: Tensor, constant_values: Any = None, *, pad_width: Any, mode: str) -> Tensor:
    return ops.pad(x, pad_width, mode, constant_values)


KERAS_3: dict[str, Function] = {name: getattr(ops, _snake_case(name)) for name in _AS_IN_KERAS_OPS}
KERAS_3 |= {
    "GetItem": _get_item,
    "Split": _split,
    "Unstack": _unstack,
    "Pad": _pad,
    "Einsum": lambda *operands, subscripts: ops.einsum(subscripts, *operands),
    "ConvertToTensor": lambda x, dtype=None, sparse=None, ragged=None: ops.cast(
        x, dtype or x.dtype
    ),
}


def _operand(value: Any) -> Any:
    """Keras 2 saves a constant tensor as bare lists of numbers."""
    return SavedConstant(value).tensor() if isinstance(value, list) else value


def _binary(function: Function) -> Function:
    return lambda x, y: function(_operand(x), _operand(y))


def _reduction(function: Function) -> Function:
    return lambda x, axis=None, keepdims=False: function(x, axis=axis, keepdims=keepdims)


def _reduce_mean(x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    require("float" in x.dtype, "TensorFlow's mean of whole numbers is not implemented")
    return ops.mean(x, axis, keepdims)


def _matmul(a: Tensor, b: Any, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    a, b = _operand(a), _operand(b)
    return ops.matmul(
        ops.swapaxes(a, -1, -2) if transpose_a else a, ops.swapaxes(b, -1, -2) if transpose_b else b
    )


def _split_by_sizes(x: Tensor, num_or_size_splits: Any, axis: int = 0, num: Any = None) -> Any:
    if isinstance(num_or_size_splits, int):
        return _split(x, num_or_size_splits, axis)
    sizes = num_or_size_splits[:-1]
    require(min(sizes, default=0) >= 0, "an open size before the last is not implemented")
    return _split(x, list(accumulate(sizes)), axis)


def _tf_pad(x: Tensor, paddings: Any, mode: str = "constant", constant_values: float = 0) -> Tensor:
    constant = mode.lower() == "constant"
    return ops.pad(x, paddings, mode.lower(), constant_values if constant else None)


_UNARY = (
    "tanh",
    "sigmoid",
    "exp",
    "log",
    "square",
    "sqrt",
    "rsqrt",
    "abs",
    "negative",
    "sin",
    "cos",
)
_BINARY = ("add", "subtract", "multiply", "divide", "maximum", "minimum", "not_equal", "logical_or")
KERAS_2: dict[str, Function] = {
    **{f"math.{name}": getattr(ops, name) for name in (*_UNARY, "softplus", "logical_not")},
    **{f"nn.{name}": getattr(ops, name) for name in ("relu", "relu6", "elu", "selu", "softsign")},
    **{f"math.{name}": _binary(getattr(ops, name)) for name in (*_BINARY, "logical_and")},
    **{
        f"math.reduce_{name}": _reduction(getattr(ops, name))
        for name in ("sum", "prod", "max", "min", "std", "any", "all")
    },
    "math.reduce_variance": _reduction(ops.var),
    "math.reduce_mean": _reduce_mean,
    "math.truediv": _binary(ops.true_divide),
    "math.pow": _binary(ops.power),
    "__operators__.add": _binary(ops.add),
    "__operators__.ne": lambda x, other: ops.not_equal(x, _operand(other)),
    "__operators__.getitem": lambda x, slice_spec, var=None: _get_item(x, slice_spec),
    "linalg.matmul": _matmul,
    "nn.softmax": lambda x, axis=None: ops.softmax(x, -1 if axis is None else axis),
    "nn.silu": lambda x: ops.silu(x),
    "nn.gelu": lambda x, approximate=False: ops.gelu(x, approximate),
    "nn.leaky_relu": lambda x, alpha=0.2: ops.leaky_relu(x, alpha),
    "clip_by_value": lambda x, clip_value_min, clip_value_max: ops.clip(
        x, clip_value_min, clip_value_max
    ),
    "cast": ops.cast,
    "concat": lambda values, axis: ops.concatenate(values, axis),
    "stack": lambda values, axis=0: ops.stack(values, axis),
    "split": _split_by_sizes,
    "unstack": _unstack,
    "expand_dims": ops.expand_dims,
    "squeeze": ops.squeeze,
    "reshape": lambda x, shape: ops.reshape(x, shape),
    "transpose": lambda x, perm=None, conjugate=False: ops.transpose(x, perm),
    "reverse": lambda x, axis: ops.flip(x, axis),
    "tile": lambda x, multiples: ops.tile(x, multiples),
    "pad": _tf_pad,
}
# TensorFlow saves these under the name of the older function that they call.
KERAS_2 |= {f"compat.v1.{name}": KERAS_2[name] for name in ("squeeze", "transpose", "pad")}

# A training golden has those that compute a mask, and + - * on two tensors.
IN_TRAINING = (
    "NotEqual", "Any", "LogicalOr", "ExpandDims", "Squeeze", "BroadcastTo", "Concatenate",
    "ZerosLike", "OnesLike", "Cast", "ConvertToTensor",
    "math.not_equal", "__operators__.ne", "math.logical_or", "math.reduce_any",
    "Add", "Subtract", "Multiply", "__operators__.add", "math.add", "math.subtract",
    "math.multiply",
)  # fmt: skip
