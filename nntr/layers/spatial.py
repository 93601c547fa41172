"""Convolution and pooling, on a view of every window at once; and padding and cropping."""

import numpy as np

from nntr.layers.base import Derivatives, Forward, Layer, Weights
from nntr.spec.base import Shape
from nntr.spec.spatial import ConvolutionSpec, CroppingSpec, Pooling2DSpec, Window, ZeroPaddingSpec
from nntr.trace.base import Array


def patches(x: Array, window: Window, fill: float = 0.0) -> Array:
    """(N, C, H, W) -> (N, C, rows, columns, h, w)"""
    (top, bottom), (left, right) = window.padding
    batch, channels, height, width = x.shape
    padded = np.full((batch, channels, top + height + bottom, left + width + right), fill, x.dtype)
    padded[:, :, top : top + height, left : left + width] = x
    plane = padded.strides[2:]
    strides = [n * s for steps in (window.stride, window.dilation) for n, s in zip(steps, plane)]
    shape = (batch, channels, *window.positions, *window.size)
    return np.ndarray(shape, x.dtype, padded, strides=(*padded.strides[:2], *strides))


def overlay(d_patches: Array, window: Window, shape: Shape) -> Array:
    """The transpose of `patches`: add every window's values back onto the cells they cover."""
    (top, bottom), (left, right) = window.padding
    height, width = top + shape[2] + bottom, left + shape[3] + right
    rows, columns = (
        np.add.outer(np.arange(positions) * stride, np.arange(size) * dilation)
        for positions, stride, size, dilation in zip(
            window.positions, window.stride, window.size, window.dilation
        )
    )
    cells = rows[:, None, :, None] * width + columns[None, :, None, :]
    planes = np.arange(shape[0] * shape[1]) * (height * width)
    total = np.zeros(len(planes) * height * width, d_patches.dtype)
    np.add.at(total, np.add.outer(planes, cells).ravel(), d_patches.ravel())
    padded = total.reshape(*shape[:2], height, width)
    return padded[:, :, top : top + shape[2], left : left + shape[3]]


def _batch_last(grouped: Array) -> Array:
    """(N, groups, rows, positions) -> (groups, rows, N x positions)"""
    return grouped.transpose(1, 2, 0, 3).reshape(*grouped.shape[1:3], -1)


class Convolution(Layer[ConvolutionSpec]):
    """conv2d, and conv1d as its case of height one."""

    def forward(self, inputs: list[Array], weights: Weights, mask: Array | None) -> Forward:
        [x], window = inputs, self.spec.window(inputs[0].shape)
        groups = self.spec.groups
        filters = weights["filter"].reshape(groups, self.spec.filters // groups, -1)
        cut = patches(x, window).transpose(0, 1, 4, 5, 2, 3)
        columns = cut.reshape(len(x), groups, filters.shape[2], -1)
        y = filters @ columns  # (N, groups, filters of a group, positions)
        if "bias" in weights:
            y += weights["bias"].reshape(groups, -1, 1)

        def back(dys: list[Array]) -> Derivatives:
            dy = dys[0].reshape(y.shape)
            d_filters = _batch_last(dy) @ _batch_last(columns).swapaxes(1, 2)
            d_columns = filters.swapaxes(1, 2) @ dy
            d_patches = d_columns.reshape(cut.shape).transpose(0, 1, 4, 5, 2, 3)
            gradients = {
                "filter": d_filters.reshape(weights["filter"].shape),
                "bias": dy.sum((0, 3)).ravel(),
            }
            return [overlay(d_patches, window, x.shape)], gradients

        return [y.reshape(len(x), -1, *window.positions)], back


class Pooling(Layer[Pooling2DSpec]):
    """Every form is a weighted sum over the window, with shares that add up to one."""

    def forward(self, inputs: list[Array], weights: Weights, mask: Array | None) -> Forward:
        [x], window = inputs, self.spec.window(inputs[0].shape)
        if self.spec.pooling.endswith("max"):
            cut = patches(x, window, -np.inf)
            y = cut.max(axis=(4, 5))
            shares = self.winners(cut == y[..., None, None]).astype(x.dtype)
        else:
            real = np.ones((1, 1, *x.shape[2:])) if mask is None else mask[:, None, None, :]
            shares = self.average_shares(patches(real.astype(x.dtype), window))
            y = (patches(x, window) * shares).sum(axis=(4, 5))
        return [y], lambda dys: ([self.spread(dys[0], shares, window, x.shape)], {})

    def winners(self, tied: Array) -> Array:
        """Global maxima share the derivative; in a window the first takes all of it."""
        if self.spec.pooling == "global_max":
            return tied / tied.sum(axis=(4, 5), keepdims=True)
        flat = tied.reshape(*tied.shape[:4], -1)
        return (flat.argmax(axis=-1)[..., None] == np.arange(flat.shape[-1])).reshape(tied.shape)

    def average_shares(self, real: Array) -> Array:
        return real / real.sum(axis=(4, 5), keepdims=True)

    def spread(self, dy: Array, shares: Array, window: Window, shape: Shape) -> Array:
        return overlay(dy[..., None, None] * shares, window, shape)


def _padded(x: Array, sides: Shape) -> Array:
    return np.pad(x, ((0, 0), (0, 0), sides[:2], sides[2:]))


def _cropped(x: Array, sides: Shape) -> Array:
    top, bottom, left, right = sides
    return x[:, :, top : x.shape[2] - bottom, left : x.shape[3] - right]


class ZeroPadding(Layer[ZeroPaddingSpec]):
    def forward(self, inputs: list[Array], weights: Weights, mask: Array | None) -> Forward:
        sides = self.spec.padding
        return [_padded(inputs[0], sides)], lambda dys: ([_cropped(dys[0], sides)], {})


class Cropping(Layer[CroppingSpec]):
    def forward(self, inputs: list[Array], weights: Weights, mask: Array | None) -> Forward:
        sides = self.spec.cropping
        return [_cropped(inputs[0], sides)], lambda dys: ([_padded(dys[0], sides)], {})
