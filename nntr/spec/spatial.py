"""Layers that work along (H, W): convolution, pooling, padding and cropping."""

from math import prod
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta

from nntr.errors import InputError, require
from nntr.spec.base import Count, Index, LayerSpec, Shape, Weight, WeightedSpec, spell

Pair = Annotated[tuple[Count, ...], Meta(min_length=2, max_length=2)]
Sides = Annotated[tuple[Index, ...], Meta(min_length=4, max_length=4)]  # top, bottom, left, right


class Window(NamedTuple):
    """Each field holds (height, width)."""

    size: Shape
    stride: Shape
    dilation: Shape
    padding: tuple[tuple[int, int], ...]  # (before, after)
    positions: Shape

    def workspace(self, x: Shape) -> int:
        padded = prod(n + sum(pad) for n, pad in zip(x[2:], self.padding))
        return x[0] * x[1] * max(padded, prod(self.positions) * prod(self.size))


def slide(x: Shape, size: Shape, stride: Shape, dilation: Shape, padding: str) -> Window:
    reach = [(k - 1) * d + 1 for k, d in zip(size, dilation)]
    same = [max((n - 1) // s * s + k - n, 0) for n, s, k in zip(x[2:], stride, reach)]
    match padding, _numbers(padding):
        case "valid", _:
            pads = [(0, 0), (0, 0)]
        case "same", _:
            pads = [(total // 2, total - total // 2) for total in same]
        case "causal", _ if x[2] == 1:
            pads = [(total, 0) for total in same]
        case _, [every]:
            pads = [(every, every)] * 2
        case _, [rows, columns]:
            pads = [(rows, rows), (columns, columns)]
        case _, [top, bottom, left, right]:
            pads = [(top, bottom), (left, right)]
        case _:
            raise InputError(f"padding = {padding} is not valid, same, or a list of sizes")
    positions = [(n + sum(p) - k) // s + 1 for n, p, k, s in zip(x[2:], pads, reach, stride)]
    require(min(positions) > 0, f"the window is larger than the padded input {spell(x)}")
    return Window(size, stride, dilation, tuple(pads), tuple(positions))


def _numbers(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    return list(map(int, parts)) if all(p.isdecimal() and len(p) < 10 for p in parts) else []


class ConvolutionSpec(WeightedSpec, frozen=True, kw_only=True):
    filters: Count
    groups: Count = 1
    padding: str = "valid"
    disable_bias: bool = False

    def window(self, x: Shape) -> Window:
        raise NotImplementedError

    def outputs(self, inputs: list[Shape]) -> list[Shape]:
        channels = inputs[0][1]
        require(
            channels % self.groups == self.filters % self.groups == 0,
            f"groups must divide the {channels} channels and the {self.filters} filters",
        )
        return [(inputs[0][0], self.filters, *self.window(inputs[0]).positions)]

    def weights(self, inputs: list[Shape]) -> dict[str, Weight]:
        bias = {} if self.disable_bias else {"bias": Weight("bias", (self.filters,))}
        shape = (self.filters, inputs[0][1] // self.groups, *self.window(inputs[0]).size)
        return {"filter": Weight("kernel", shape), **bias}

    def workspace(self, inputs: list[Shape]) -> int:
        return self.window(inputs[0]).workspace(inputs[0])


class Conv2DSpec(ConvolutionSpec, frozen=True, kw_only=True):
    type = "conv2d"
    kernel_size: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)

    def window(self, x: Shape) -> Window:
        return slide(x, self.kernel_size, self.stride, self.dilation, self.padding)


class Conv1DSpec(ConvolutionSpec, frozen=True, kw_only=True):
    type = "conv1d"
    kernel_size: Count
    stride: Count = 1
    dilation: Count = 1

    def window(self, x: Shape) -> Window:
        require(x[2] == 1, f"needs an input C:1:W, not {spell(x)}")
        sides = _numbers(self.padding)
        require(len(sides) <= 2, "padding takes one size, or left,right")
        padding = f"0,0,{sides[0]},{sides[-1]}" if sides else self.padding
        return slide(x, (1, self.kernel_size), (1, self.stride), (1, self.dilation), padding)


class Pooling2DSpec(LayerSpec, frozen=True, kw_only=True):
    type = "pooling2d"
    pooling: Literal["max", "average", "global_max", "global_average"]
    pool_size: Pair | None = None
    stride: Pair = (1, 1)
    padding: str = "valid"
    mask_from: tuple[str, ...] = ()

    def window(self, x: Shape) -> Window:
        if self.pooling.startswith("global"):
            plain = self.stride == (1, 1) and self.padding == "valid"
            require(plain, "global pooling takes no stride or padding")
            return slide(x, x[2:], self.stride, (1, 1), self.padding)
        if self.pool_size is None:
            raise InputError("pool_size is missing")
        window = slide(x, self.pool_size, self.stride, (1, 1), self.padding)
        inside = all(max(pad) < size for pad, size in zip(window.padding, window.size))
        require(inside, "padding must be smaller than pool_size")
        return window

    def outputs(self, inputs: list[Shape]) -> list[Shape]:
        masks = self.pooling == "global_average" and inputs[0][2] == 1
        require(masks or not self.mask_from, "mask_from needs global_average over C:1:T")
        return [(*inputs[0][:2], *self.window(inputs[0]).positions)]

    def mask_sources(self) -> tuple[str, ...]:
        return self.mask_from

    def averaged_terms(self, inputs: list[Shape]) -> int:
        return prod(self.window(inputs[0]).size) if self.pooling.endswith("average") else 0

    def time_axis(self) -> int:
        return 3 if self.mask_from else 2

    def workspace(self, inputs: list[Shape]) -> int:
        return self.window(inputs[0]).workspace(inputs[0])


class ZeroPaddingSpec(LayerSpec, frozen=True, kw_only=True):
    type = "zero_padding"
    padding: Sides

    def outputs(self, inputs: list[Shape]) -> list[Shape]:
        (batch, channels, height, width), (top, bottom, left, right) = inputs[0], self.padding
        return [(batch, channels, top + height + bottom, left + width + right)]


class CroppingSpec(LayerSpec, frozen=True, kw_only=True):
    type = "cropping"
    cropping: Sides

    def outputs(self, inputs: list[Shape]) -> list[Shape]:
        (batch, channels, height, width), (top, bottom, left, right) = inputs[0], self.cropping
        kept = height - top - bottom, width - left - right
        require(min(kept) > 0, f"cropping leaves nothing of {spell(inputs[0])}")
        return [(batch, channels, *kept)]
