"""Dense, elementwise, joining, reshaping and normalizing layers."""

from math import prod
from typing import Annotated, Literal

from msgspec import Meta

from nntr.errors import require
from nntr.spec.base import Amount, Axis, Count, Layer, Rate, Shape, Weighted, require_shape, spell


class Input(Layer, frozen=True, kw_only=True):
    type = "input"
    normalization: bool = False
    standardization: bool = False

    def __post_init__(self) -> None:
        require(not self.normalization, "normalization = true is not implemented")
        require(not self.standardization, "standardization = true is not implemented")


class FullyConnected(Weighted, frozen=True, kw_only=True):
    type = "fully_connected"
    unit: Count
    disable_bias: bool = False

    def outputs(self, inputs: list[Shape]) -> list[Shape]:
        return [(*inputs[0][:3], self.unit)]

    def weights(self, inputs: list[Shape]) -> dict[str, Shape]:
        bias: dict[str, Shape] = {} if self.disable_bias else {"bias": (self.unit,)}
        return {"weight": (inputs[0][3], self.unit), **bias}


class Embedding(Weighted, frozen=True, kw_only=True):
    type = "embedding"
    reads_indices = True
    in_dim: Count
    out_dim: Count
    mask_zero: bool = False

    def outputs(self, inputs: list[Shape]) -> list[Shape]:
        batch, *_, steps = inputs[0]
        require_shape("the indices", inputs[0], (batch, 1, 1, steps))
        return [(batch, 1, steps, self.out_dim)]

    def weights(self, inputs: list[Shape]) -> dict[str, Shape]:
        return {"table": (self.in_dim, self.out_dim)}

    def padding_value(self) -> float | None:
        return 0.0 if self.mask_zero else None


class Masking(Layer, frozen=True, kw_only=True):
    type = "masking"
    spelled = ("mask_value",)
    mask_value: Annotated[float, Meta(ge=-3e38, le=3e38)] = 0.0

    def outputs(self, inputs: list[Shape]) -> list[Shape]:
        require(inputs[0][1] == 1, f"needs a sequence 1:T:F, not {spell(inputs[0])}")
        return inputs

    def padding_value(self) -> float:
        return self.mask_value


class Activation(Layer, frozen=True, kw_only=True):
    type = "activation"
    spelled = ("activation",)

    def activations(self) -> dict[str, str]:
        return {} if self.activation == "softmax" else {"activation": self.activation}

    def probabilities(self) -> str:
        return self.activation if self.activation in ("sigmoid", "softmax") else ""


class Dropout(Layer, frozen=True, kw_only=True):
    type = "dropout"
    dropout_rate: Rate = 0.0

    def __post_init__(self) -> None:
        require(not self.dropout_rate, "dropout_rate draws a random mask that no file can replay")


class Identity(Layer, frozen=True, kw_only=True):
    """Only wiring: it has no entry in a trace."""

    type = "identity"

    def input_counts(self) -> None:
        return None


class Multiout(Layer, frozen=True, kw_only=True):
    """Only wiring: it has no entry in a trace."""

    type = "multiout"


class Flatten(Layer, frozen=True, kw_only=True):
    type = "flatten"

    def outputs(self, inputs: list[Shape]) -> list[Shape]:
        return [(inputs[0][0], 1, 1, prod(inputs[0][1:]))]


class Reshape(Layer, frozen=True, kw_only=True):
    type = "reshape"
    target_shape: Annotated[tuple[int, ...], Meta(min_length=1, max_length=4)]

    def outputs(self, inputs: list[Shape]) -> list[Shape]:
        batch, size = inputs[0][0], prod(inputs[0][1:])
        target = (1, 1, *self.target_shape)[-3:]
        if target.count(-1) == 1 and 0 not in target:
            target = tuple(size // -prod(target) if n == -1 else n for n in target)
        fits = min(target) > 0 and prod(target) == size
        require(fits, f"target_shape does not hold the {size} values of {spell(inputs[0])}")
        return [(batch, *target)]


class Permute(Layer, frozen=True, kw_only=True):
    type = "permute"
    direction: tuple[Axis, ...]

    def outputs(self, inputs: list[Shape]) -> list[Shape]:
        require(sorted(self.direction) == [1, 2, 3], "direction must list 1, 2 and 3 once each")
        return [tuple(inputs[0][axis] for axis in (0, *self.direction))]


class RepeatVector(Layer, frozen=True, kw_only=True):
    type = "repeat_vector"
    steps: Count

    def outputs(self, inputs: list[Shape]) -> list[Shape]:
        batch, *_, width = inputs[0]
        require_shape("the input", inputs[0], (batch, 1, 1, width))
        return [(batch, 1, self.steps, width)]


class Addition(Layer, frozen=True, kw_only=True):
    type = "addition"

    def input_counts(self) -> None:
        return None

    def outputs(self, inputs: list[Shape]) -> list[Shape]:
        for shape in inputs:
            require_shape("every input", shape, inputs[0])
        return inputs[:1]


class Concat(Layer, frozen=True, kw_only=True):
    type = "concat"
    axis: Axis | None = None

    def input_counts(self) -> None:
        return None

    def along(self, shape: Shape) -> int:
        return self.axis or (3 if shape[1] > 1 else 1)

    def outputs(self, inputs: list[Shape]) -> list[Shape]:
        axis = self.along(inputs[0])
        before, after = inputs[0][:axis], inputs[0][axis + 1 :]
        for shape in inputs:
            require_shape(f"an input joined on axis {axis}", shape, (*before, shape[axis], *after))
        return [(*before, sum(shape[axis] for shape in inputs), *after)]


class BatchNormalization(Weighted, frozen=True, kw_only=True):
    type = "batch_normalization"
    epsilon: Amount = 0.001
    momentum: Rate = 0.99
    axis: Axis | None = None
    statistics: Literal["batch", "moving"] = "batch"
    # For each c, the moving variance takes the variance of the batch's n values times n / (n - c).
    variance_corrections: tuple[Annotated[float, Meta(ge=0, lt=2)], ...] = ()

    def along(self, shape: Shape) -> int:
        return self.axis or (1 if shape[1] > 1 else 3)

    def weights(self, inputs: list[Shape]) -> dict[str, Shape]:
        shape = (inputs[0][self.along(inputs[0])],)
        return dict.fromkeys((*self.running(), "gamma", "beta"), shape)

    def running(self) -> tuple[str, ...]:
        return ("moving_mean", "moving_variance")


class LayerNormalization(Weighted, frozen=True, kw_only=True):
    type = "layer_normalization"
    axis: Annotated[tuple[Axis, ...], Meta(min_length=1)]
    epsilon: Amount = 0.001

    def weights(self, inputs: list[Shape]) -> dict[str, Shape]:
        shape = tuple(inputs[0][axis] for axis in sorted(set(self.axis)))
        return {"gamma": shape, "beta": shape}
