"""Batch and layer normalization: the same standardization over different axes."""

from math import prod
from typing import TypeVar

import numpy as np

from nntr.layers.base import Derivatives, Forward, Layer, Weights
from nntr.spec.basic import BatchNormalizationSpec, LayerNormalizationSpec, NormalizationSpec
from nntr.trace.base import Array

Axes = tuple[int, ...]
Spec = TypeVar("Spec", bound=NormalizationSpec)


class Normalization(Layer[Spec]):
    def moments(self, x: Array, over: Axes) -> tuple[Array, Array]:
        return x.mean(over, keepdims=True), x.var(over, keepdims=True)

    def inverse_deviation(self, variance: Array) -> Array:
        return 1 / np.sqrt(variance + self.spec.epsilon)

    def through_moments(self, d_standard: Array, standard: Array, over: Axes) -> Array:
        """Take out what the mean and the variance absorb of a change in x."""
        mean = d_standard.mean(over, keepdims=True)
        return d_standard - mean - standard * (d_standard * standard).mean(over, keepdims=True)

    def normalize(
        self, x: Array, weights: Weights, moments: tuple[Array, Array], over: Axes, shared: Axes
    ) -> Forward:
        """`moments` depend on x along `over`; gamma and beta are constant along `shared`."""
        shape = [1 if axis in shared else n for axis, n in enumerate(x.shape)]
        gamma = weights["gamma"].reshape(shape) if self.spec.scale else 1.0
        beta = weights["beta"].reshape(shape) if self.spec.center else 0.0
        mean, variance = moments
        scale = self.inverse_deviation(variance)
        standard = (x - mean) * scale

        def back(dys: list[Array]) -> Derivatives:
            [dy] = dys
            dx = self.through_moments(dy * gamma, standard, over) if over else dy * gamma
            return [dx * scale], {"gamma": (dy * standard).sum(shared), "beta": dy.sum(shared)}

        return [gamma * standard + beta], back


class BatchNormalization(Normalization[BatchNormalizationSpec]):
    def forward(self, inputs: list[Array], weights: Weights, mask: Array | None) -> Forward:
        [x] = inputs
        others = tuple(axis for axis in range(4) if axis != self.spec.along(x.shape))
        moving = [weights[name] for name in self.spec.running()]
        if self.spec.statistics == "moving":
            mean, variance = (np.expand_dims(moment, others) for moment in moving)
            outputs, back = self.normalize(x, weights, (mean, variance), (), others)
            return outputs + moving, back
        moments = self.moments(x, others)
        outputs, back = self.normalize(x, weights, moments, others, others)
        keep = self.spec.momentum
        mean, variance = moments
        estimates = mean, variance * self.variance_factor(x.size // mean.size)
        moved = [keep * old + (1 - keep) * new.ravel() for old, new in zip(moving, estimates)]
        return outputs + moved, back

    def variance_factor(self, count: int) -> float:
        """From the variance of `count` values to what the moving variance takes."""
        if count == 1:  # there is no variance to correct
            return 1.0
        return prod(count / (count - correction) for correction in self.spec.variance_corrections)


class LayerNormalization(Normalization[LayerNormalizationSpec]):
    def forward(self, inputs: list[Array], weights: Weights, mask: Array | None) -> Forward:
        [x], over = inputs, tuple(set(self.spec.axis))
        others = tuple(axis for axis in range(4) if axis not in over)
        return self.normalize(x, weights, self.moments(x, over), over, others)
