"""Layers that make one tensor of several."""

from functools import reduce
from itertools import accumulate

import numpy as np

from nntr.layers.base import Derivatives, Forward, Layer, Weights
from nntr.spec.base import Shape
from nntr.spec.merging import ArithmeticSpec, ConcatSpec
from nntr.trace.base import Array


def summed_to(derivative: Array, shape: Shape) -> Array:
    """The transpose of broadcasting: add up the copies of each value."""
    repeated = tuple(axis for axis, n in enumerate(shape) if n < derivative.shape[axis])
    return derivative.sum(repeated, keepdims=True) if repeated else derivative


class Arithmetic(Layer[ArithmeticSpec]):
    def combine(self, inputs: list[Array]) -> Array:
        raise NotImplementedError

    def shares(self, inputs: list[Array], dy: Array) -> list[Array]:
        """Each input's derivative, in the output's shape."""
        raise NotImplementedError

    def forward(self, inputs: list[Array], weights: Weights, mask: Array | None) -> Forward:
        def back(dys: list[Array]) -> Derivatives:
            shares = self.shares(inputs, dys[0])
            return [summed_to(share, x.shape) for share, x in zip(shares, inputs)], {}

        return [self.combine(inputs)], back


class Addition(Arithmetic):
    def combine(self, inputs: list[Array]) -> Array:
        return sum(inputs[1:], inputs[0])

    def shares(self, inputs: list[Array], dy: Array) -> list[Array]:
        return [dy] * len(inputs)


class Average(Arithmetic):
    def combine(self, inputs: list[Array]) -> Array:
        return sum(inputs[1:], inputs[0]) / len(inputs)

    def shares(self, inputs: list[Array], dy: Array) -> list[Array]:
        return [dy / len(inputs)] * len(inputs)


class Subtract(Arithmetic):
    def combine(self, inputs: list[Array]) -> Array:
        return inputs[0] - inputs[1]

    def shares(self, inputs: list[Array], dy: Array) -> list[Array]:
        return [dy, -dy]


class Multiply(Arithmetic):
    def combine(self, inputs: list[Array]) -> Array:
        return reduce(np.multiply, inputs)

    def shares(self, inputs: list[Array], dy: Array) -> list[Array]:
        return [self.combine([dy, *inputs[:n], *inputs[n + 1 :]]) for n in range(len(inputs))]


class Concat(Layer[ConcatSpec]):
    def forward(self, inputs: list[Array], weights: Weights, mask: Array | None) -> Forward:
        axis = self.spec.along(inputs[0].shape)
        cuts = list(accumulate(x.shape[axis] for x in inputs[:-1]))
        return [np.concatenate(inputs, axis)], lambda dys: (np.split(dys[0], cuts, axis), {})
