"""A layer that only Keras can compute."""

from nntr.layers.base import Derivatives, Forward, Layer, Weights
from nntr.spec.opaque import OpaqueSpec
from nntr.trace.base import Array


class Opaque(Layer[OpaqueSpec]):
    """Its last inputs are what Keras gave for it, and it returns those whatever the others are."""

    def forward(self, inputs: list[Array], weights: Weights, mask: Array | None) -> Forward:
        def back(dys: list[Array]) -> Derivatives:
            raise NotImplementedError("only inference goldens have opaque layers")

        return inputs[-len(self.spec.output_sizes) :], back
