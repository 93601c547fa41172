"""The interface of a layer, ours or a user's."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from nntr.layers.activations import ACTIVATIONS, Activation, leaky_relu
from nntr.trace.base import Array

Weights = dict[str, Array]  # by the names in the docs: weight_ih, bias, ...
Derivatives = tuple[list[Array], Weights]  # one dx per input, and the weights' gradients
Back = Callable[[list[Array]], Derivatives]  # takes one dy per output
Forward = tuple[list[Array], Back]


class Layer:
    """Computes in the dtype that it is given, and remembers nothing from one call to the next."""

    def __init__(self, spec: Any) -> None:
        self.spec = spec

    def forward(self, inputs: list[Array], weights: Weights, mask: Array | None) -> Forward:
        """Return the outputs and the backward pass, which is valid until the next call.

        Tensors are (N, C, H, W). `mask` is (N, T), false at padded steps. The new values of the
        weights that a forward pass rewrites (moving statistics, state) follow the outputs.
        """
        raise NotImplementedError

    @cached_property
    def activations(self) -> dict[str, Activation]:
        """By INI key."""
        return {key: self.activation(name) for key, name in self.spec.activations().items()}

    def activation(self, name: str) -> Activation:
        return leaky_relu(self.spec.negative_slope) if name == "leaky_relu" else ACTIVATIONS[name]
