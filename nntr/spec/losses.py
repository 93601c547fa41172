"""Loss layers. The graph gives each a second input, its label."""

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


class MSE(Loss, frozen=True, kw_only=True):
    type = "mse"


class MAE(Loss, frozen=True, kw_only=True):
    type = "mae"


class ConstantDerivative(Loss, frozen=True, kw_only=True):
    type = "constant_derivative"


class CrossEntropy(Loss, frozen=True, kw_only=True):
    """A loss whose derivative is a difference of two numbers of size one."""


class OnLogits(CrossEntropy, frozen=True, kw_only=True):
    """It stands in for the final activation, whose values a candidate may give all the same."""


class CrossSigmoid(OnLogits, frozen=True, kw_only=True):
    type = "cross_sigmoid"


class CrossSoftmax(OnLogits, frozen=True, kw_only=True):
    type = "cross_softmax"
    mean_over_steps: bool = False


class BinaryCrossentropy(CrossEntropy, frozen=True, kw_only=True):
    type = "binary_crossentropy"


class CategoricalCrossentropy(CrossEntropy, frozen=True, kw_only=True):
    type = "categorical_crossentropy"


class SparseCategoricalCrossentropy(CrossEntropy, frozen=True, kw_only=True):
    type = "sparse_categorical_crossentropy"
