"""Layers that make one tensor of several."""

from math import prod

from nntr.errors import require
from nntr.spec.base import Axis, LayerSpec, Shape, require_shape, spell


class ArithmeticSpec(LayerSpec, frozen=True, kw_only=True):
    broadcast: bool = False  # an axis of size one is repeated to fit the other inputs

    def input_counts(self) -> tuple[int, ...] | None:
        return None

    def outputs(self, inputs: list[Shape]) -> list[Shape]:
        output = tuple(map(max, zip(*inputs))) if self.broadcast else inputs[0]
        for shape in inputs:
            if self.broadcast:
                fits = all(n in (1, whole) for n, whole in zip(shape, output))
                require(fits, f"{spell(shape)} cannot be broadcast to {spell(output)}")
            else:
                require_shape("every input", shape, output)
        return [output]

    def averaged_terms(self, inputs: list[Shape]) -> int:
        if not self.broadcast:
            return 0
        return prod(self.outputs(inputs)[0]) // min(map(prod, inputs))


class AdditionSpec(ArithmeticSpec, frozen=True, kw_only=True):
    type = "addition"


class AverageSpec(ArithmeticSpec, frozen=True, kw_only=True):
    type = "average"


class MultiplySpec(ArithmeticSpec, frozen=True, kw_only=True):
    type = "multiply"


class SubtractSpec(ArithmeticSpec, frozen=True, kw_only=True):
    type = "subtract"

    def input_counts(self) -> tuple[int, ...]:
        return (2,)


class ConcatSpec(LayerSpec, frozen=True, kw_only=True):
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
