"""Layers that change each value alone, with weights that may differ from feature to feature."""

import numpy as np

from nntr.layers.base import Derivatives, Forward, Layer, Weights
from nntr.layers.merging import summed_to
from nntr.spec.featurewise import FixedNormalizationSpec, PReLUSpec, RescalingSpec, spread_shape
from nntr.trace.base import Array


class PReLU(Layer[PReLUSpec]):
    def forward(self, inputs: list[Array], weights: Weights, mask: Array | None) -> Forward:
        [x] = inputs
        alpha = weights["alpha"].reshape(spread_shape(x.shape, self.spec.axis))
        negative = np.minimum(x, 0)

        def back(dys: list[Array]) -> Derivatives:
            [dy] = dys
            slope = (x > 0) + alpha * (x < 0)  # at zero there is none, as in Keras
            gradient = summed_to(dy * negative, alpha.shape)
            return [dy * slope], {"alpha": gradient.reshape(weights["alpha"].shape)}

        return [np.maximum(x, 0) + alpha * negative], back


class Rescaling(Layer[RescalingSpec]):
    def forward(self, inputs: list[Array], weights: Weights, mask: Array | None) -> Forward:
        [x], shape = inputs, spread_shape(inputs[0].shape, self.spec.axis)
        scale, offset = weights["scale"].reshape(shape), weights["offset"].reshape(shape)
        return [x * scale + offset], lambda dys: ([dys[0] * scale], {})


class FixedNormalization(Layer[FixedNormalizationSpec]):
    def forward(self, inputs: list[Array], weights: Weights, mask: Array | None) -> Forward:
        [x], shape = inputs, spread_shape(inputs[0].shape, self.spec.axis)
        mean, variance = weights["mean"].reshape(shape), weights["variance"].reshape(shape)
        deviation = np.maximum(np.sqrt(variance), self.spec.least_deviation)
        if self.spec.invert:
            return [x * deviation + mean], lambda dys: ([dys[0] * deviation], {})
        return [(x - mean) / deviation], lambda dys: ([dys[0] / deviation], {})
