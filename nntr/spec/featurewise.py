"""Layers that change each value alone, with weights that may differ from feature to feature."""

from math import prod

from nntr.spec.base import Amount, Axis, LayerSpec, Shape, Weight, WeightedSpec


def spread_shape(x: Shape, axes: tuple[int, ...]) -> Shape:
    """That of a weight that varies along `axes`, as it is broadcast over x."""
    return tuple(n if axis in axes else 1 for axis, n in enumerate(x))


def _stored_shape(x: Shape, axes: tuple[int, ...]) -> Shape:
    return tuple(n for axis, n in enumerate(x) if axis in axes) or (1,)


class PReLUSpec(WeightedSpec, frozen=True, kw_only=True):
    type = "prelu"
    axis: tuple[Axis, ...] = ()

    def weights(self, inputs: list[Shape]) -> dict[str, Weight]:
        return {"alpha": Weight("kernel", _stored_shape(inputs[0], self.axis))}

    def summed_terms(self, inputs: list[Shape], outputs: list[Shape]) -> int:
        return prod(inputs[0]) // prod(_stored_shape(inputs[0], self.axis))


class RescalingSpec(LayerSpec, frozen=True, kw_only=True):
    type = "rescaling"
    axis: tuple[Axis, ...] = ()

    def weights(self, inputs: list[Shape]) -> dict[str, Weight]:
        constant = Weight("constant", _stored_shape(inputs[0], self.axis))
        return {"scale": constant, "offset": constant}


class FixedNormalizationSpec(LayerSpec, frozen=True, kw_only=True):
    """By statistics that were taken before training."""

    type = "normalization"
    axis: tuple[Axis, ...] = ()
    invert: bool = False
    least_deviation: Amount = 1e-7

    def weights(self, inputs: list[Shape]) -> dict[str, Weight]:
        constant = Weight("constant", _stored_shape(inputs[0], self.axis))
        return {"mean": constant, "variance": constant}
