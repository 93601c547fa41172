"""Elementwise activations and their slopes. At a kink the slope is TensorFlow's."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from nntr.trace.base import Array

SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
_GELU_ROOT, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


Slope = Callable[[Array, Array, Array | None], Array]  # (x, y, out) -> out, or a new array
# As an operand, an array of the right type is twice as fast as a Python number.
ONE = {np.dtype(kind): np.array(1, kind) for kind in (np.float16, np.float32, np.float64)}


class Apply(Protocol):
    def __call__(self, x: Array, /, out: Array) -> Array:
        """Returns `out`, which may be x itself."""


class Activation(NamedTuple):
    apply: Apply
    slope: Slope
    needs_input: bool = False  # otherwise `slope` reads y alone, and x may be overwritten
    curved: bool = True  # otherwise it is made of straight lines

    def __call__(self, x: Array) -> Array:
        return self.apply(x, out=np.empty_like(x))


def from_formula(function: Callable[[Array], Array]) -> Apply:
    def apply(x: Array, out: Array) -> Array:
        out[...] = function(x)
        return out

    return apply


def _sigmoid(x: Array, out: Array) -> Array:
    one = ONE[out.dtype]
    np.exp(np.negative(x, out=out), out=out)
    out += one
    return np.divide(one, out, out=out)


def _sigmoid_slope(x: Array, y: Array, out: Array | None) -> Array:
    slope = np.subtract(ONE[y.dtype], y, out=out)
    slope *= y
    return slope


def _tanh_slope(x: Array, y: Array, out: Array | None) -> Array:
    square = np.square(y, out=out)
    return np.subtract(ONE[y.dtype], square, out=square)


sigmoid = Activation(_sigmoid, _sigmoid_slope)
tanh = Activation(np.tanh, _tanh_slope)


def softplus(x: Array) -> Array:
    return np.logaddexp(0.0, x)


def softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def leaky_relu(negative_slope: float) -> Activation:
    return Activation(
        from_formula(lambda x: np.where(x > 0, x, negative_slope * x)),
        lambda x, y, out: np.where(y > 0, 1, negative_slope).astype(y.dtype),
        curved=False,
    )


def hard_sigmoid(rise: float) -> Activation:
    return Activation(
        from_formula(lambda x: np.clip(rise * x + 0.5, 0, 1)),
        lambda x, y, out: ((y > 0) & (y < 1)) * y.dtype.type(rise),
        curved=False,
    )


def _elu(scale: float, alpha: float) -> Activation:
    return Activation(
        from_formula(lambda x: scale * np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))),
        lambda x, y, out: np.where(y < 0, y + scale * alpha, scale),
    )


def _self_gated(gate: Callable[[Array], Array], slope: Callable[[Array], Array]) -> Activation:
    """x · gate(x)"""
    return Activation(
        from_formula(lambda x: x * gate(x)), lambda x, y, out: gate(x) + x * slope(x), True
    )


def _swish(beta: float) -> Activation:
    return _self_gated(
        lambda x: sigmoid(beta * x), lambda x: beta * sigmoid(beta * x) * sigmoid(-beta * x)
    )


def _normal_cdf(x: Array) -> Array:
    tail = map(math.erfc, (x * -math.sqrt(0.5)).ravel().tolist())  # NumPy has no erf
    return 0.5 * np.fromiter(tail, x.dtype, x.size).reshape(x.shape)


def _gelu_tanh(x: Array) -> Array:
    return np.tanh(_GELU_ROOT * (x + _GELU_CUBIC * x**3))


ACTIVATIONS = {
    "none": Activation(np.positive, lambda x, y, out: np.ones_like(y), curved=False),
    "sigmoid": sigmoid,
    "tanh": tanh,
    "relu": Activation(
        lambda x, out: np.maximum(x, 0, out=out), lambda x, y, out: np.sign(y), curved=False
    ),
    "hard_sigmoid": hard_sigmoid(1 / 6),
    "hard_sigmoid_keras2": hard_sigmoid(0.2),
    "softplus": Activation(from_formula(softplus), lambda x, y, out: -np.expm1(-y)),
    "elu": _elu(1.0, 1.0),
    "selu": _elu(SELU_SCALE, SELU_ALPHA),
    "swish": _swish(1.0),
    "sigmoid_gelu": _swish(1.702),
    "gelu": _self_gated(_normal_cdf, lambda x: np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)),
    "tanh_gelu": _self_gated(
        lambda x: 0.5 * (1 + _gelu_tanh(x)),
        lambda x: 0.5 * (1 - _gelu_tanh(x) ** 2) * _GELU_ROOT * (1 + 3 * _GELU_CUBIC * x * x),
    ),
    "mish": _self_gated(
        lambda x: np.tanh(softplus(x)), lambda x: (1 - np.tanh(softplus(x)) ** 2) * sigmoid(x)
    ),
    "relu6": Activation(
        lambda x, out: np.clip(x, 0, 6, out=out),
        lambda x, y, out: ((y > 0) & (y < 6)).astype(y.dtype),
        curved=False,
    ),
    "hard_swish": _self_gated(
        lambda x: np.clip(x / 6 + 0.5, 0, 1), lambda x: (np.abs(x) < 3) * x.dtype.type(1 / 6)
    ),
    "softsign": Activation(
        from_formula(lambda x: x / (1 + np.abs(x))), lambda x, y, out: np.square(1 - np.abs(y))
    ),
}
