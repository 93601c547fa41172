"""The interface of a layer, ours or a user's."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Generic, TypeVar

from nntr.layers.activations import ACTIVATIONS, Activation, leaky_relu
from nntr.spec.base import LayerSpec
from nntr.trace.base import Array

Weights = dict[str, Array]  # by the names in the docs: weight_ih, bias, ...
Derivatives = tuple[list[Array], Weights]  # one dx per input, and the weights' gradients
Back = Callable[[list[Array]], Derivatives]  # takes one dy per output
Forward = tuple[list[Array], Back]
Spec = TypeVar("Spec", bound=LayerSpec)


class Layer(Generic[Spec]):
    """Computes in the dtype that it is given, and remembers nothing from one call to the next."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    def forward(self, inputs: list[Array], weights: Weights, mask: Array | None) -> Forward:
        """Return the outputs and the backward pass, which is valid until the next call.

        Tensors are (N, C, H, W). `mask` is (N, T), false at padded steps. The new values of the
        weights that a forward pass rewrites (moving statistics, state) follow the outputs. The
        backward pass may be called more than once, and reads the weights' arrays as they are then.
        """
        raise NotImplementedError

    @cached_property
    def activations(self) -> dict[str, Activation]:
        """By INI key."""
        slope = self.spec.negative_slope
        return {
            key: leaky_relu(slope) if name == "leaky_relu" else ACTIVATIONS[name]
            for key, name in self.spec.activations().items()
        }


AnyLayer = Layer[Any]
