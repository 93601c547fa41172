"""Loss layers. The graph gives each a second input, its label."""

from math import prod

from nntr.spec.base import Amount, LayerSpec, Shape


class LossSpec(LayerSpec, frozen=True, kw_only=True):
    lacks = ("activation", "negative_slope", "flatten", "shared_from", "input_shape")
    loss_weight: Amount = 1.0
    mask_from: tuple[str, ...] = ()
    mean_over_padding: bool = False

    def outputs(self, inputs: list[Shape]) -> list[Shape]:
        return [()]

    def mask_sources(self) -> tuple[str, ...]:
        return self.mask_from

    def divisor(self, y: Shape) -> int:
        """What the sum of the loss's terms is divided by."""
        return prod(y)


class MSESpec(LossSpec, frozen=True, kw_only=True):
    type = "mse"


class MAESpec(LossSpec, frozen=True, kw_only=True):
    type = "mae"


class ConstantDerivativeSpec(LossSpec, frozen=True, kw_only=True):
    type = "constant_derivative"

    def divisor(self, y: Shape) -> int:
        return 1


class CrossEntropySpec(LossSpec, frozen=True, kw_only=True):
    """A loss whose derivative is a difference of two numbers of size one."""

    def cancelling_derivative(self, inputs: list[Shape]) -> float:
        return self.loss_weight / self.divisor(inputs[0])


class OverClassesSpec(CrossEntropySpec, frozen=True, kw_only=True):
    """A cross-entropy with one value per row of classes."""

    def divisor(self, y: Shape) -> int:
        return prod(y[:3])


class OnLogitsSpec(CrossEntropySpec, frozen=True, kw_only=True):
    """It stands in for the final activation, whose values a candidate may give all the same."""


class CrossSigmoidSpec(OnLogitsSpec, frozen=True, kw_only=True):
    type = "cross_sigmoid"

    def probabilities(self) -> str:
        return "sigmoid"


class CrossSoftmaxSpec(OnLogitsSpec, frozen=True, kw_only=True):
    type = "cross_softmax"
    mean_over_steps: bool = False

    def divisor(self, y: Shape) -> int:
        return prod(y[:3]) if self.mean_over_steps else y[0]

    def probabilities(self) -> str:
        return "softmax"


class BinaryCrossentropySpec(CrossEntropySpec, frozen=True, kw_only=True):
    type = "binary_crossentropy"


class CategoricalCrossentropySpec(OverClassesSpec, frozen=True, kw_only=True):
    type = "categorical_crossentropy"


class SparseCategoricalCrossentropySpec(OverClassesSpec, frozen=True, kw_only=True):
    type = "sparse_categorical_crossentropy"
