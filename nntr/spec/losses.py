"""Loss layers. The graph gives each a second input, its label."""

from math import prod

from nntr.spec.base import Amount, Layer, Shape


class Loss(Layer, frozen=True, kw_only=True):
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


class MSE(Loss, frozen=True, kw_only=True):
    type = "mse"


class MAE(Loss, frozen=True, kw_only=True):
    type = "mae"


class ConstantDerivative(Loss, frozen=True, kw_only=True):
    type = "constant_derivative"

    def divisor(self, y: Shape) -> int:
        return 1


class CrossEntropy(Loss, frozen=True, kw_only=True):
    """A loss whose derivative is a difference of two numbers of size one."""

    def cancelling_derivative(self, inputs: list[Shape]) -> float:
        return self.loss_weight / self.divisor(inputs[0])


class OverClasses(CrossEntropy, frozen=True, kw_only=True):
    """A cross-entropy with one value per row of classes."""

    def divisor(self, y: Shape) -> int:
        return prod(y[:3])


class OnLogits(CrossEntropy, frozen=True, kw_only=True):
    """It stands in for the final activation, whose values a candidate may give all the same."""


class CrossSigmoid(OnLogits, frozen=True, kw_only=True):
    type = "cross_sigmoid"

    def probabilities(self) -> str:
        return "sigmoid"


class CrossSoftmax(OnLogits, frozen=True, kw_only=True):
    type = "cross_softmax"
    mean_over_steps: bool = False

    def divisor(self, y: Shape) -> int:
        return prod(y[:3]) if self.mean_over_steps else y[0]

    def probabilities(self) -> str:
        return "softmax"


class BinaryCrossentropy(CrossEntropy, frozen=True, kw_only=True):
    type = "binary_crossentropy"


class CategoricalCrossentropy(OverClasses, frozen=True, kw_only=True):
    type = "categorical_crossentropy"


class SparseCategoricalCrossentropy(OverClasses, frozen=True, kw_only=True):
    type = "sparse_categorical_crossentropy"
