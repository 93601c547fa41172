"""A layer of an inference golden that we have no mathematics for: only what Keras gave is known."""

from math import prod

from nntr.errors import require
from nntr.spec.base import Amount, LayerSpec, Shape


class OpaqueSpec(LayerSpec, frozen=True, kw_only=True):
    type = "opaque"
    lacks = ("activation", "negative_slope", "flatten", "shared_from", "input_shape")
    keras_class: str
    output_sizes: tuple[str, ...]  # each output's shape in Keras, without the batch: 5x4x3
    rounding: tuple[Amount, ...]  # how far each output moved when the recorder nudged the model
    stateful: bool = False  # a call depends on the calls before it

    def __post_init__(self) -> None:
        require(len(self.rounding) == len(self.output_sizes), "rounding needs one value per output")
        sizes = [size for text in self.output_sizes for size in text.split("x")]
        whole = all(size.isdecimal() and len(size) < 10 and int(size) for size in sizes)
        require(whole, "output_sizes takes shapes such as 5x4x3")

    def input_counts(self) -> None:
        return None

    def keras_shapes(self, inputs: list[Shape]) -> list[Shape]:
        return [(inputs[0][0], *map(int, text.split("x"))) for text in self.output_sizes]

    def outputs(self, inputs: list[Shape]) -> list[Shape]:
        return list(map(four_axes, self.keras_shapes(inputs)))


def four_axes(shape: Shape) -> Shape:
    """A Keras shape of any rank as (N, C, H, W), with its values in the same order."""
    batch, *sizes = shape
    return batch, prod(sizes[:-2]), *(1, 1, *sizes)[-2:]
