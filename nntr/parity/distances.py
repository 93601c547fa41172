"""Largest magnitudes and distances of many tensors at once. NaN always comes through."""

from collections.abc import Callable
from itertools import accumulate

import numpy as np

from nntr.trace.base import Array

CHUNK = 1 << 16  # values worked on at a time: small tensors are joined, large ones are cut


def magnitudes(arrays: list[Array]) -> list[float]:
    return _largest(np.abs, arrays)


def distances(got: list[Array], expected: list[Array], slack: float = 0.0) -> list[float]:
    return _largest(lambda a, b: gap(a, b, slack), got, expected)


def gap(got: Array, expected: Array, slack: float = 0.0) -> Array:
    """Each element's error, less `slack` times its own magnitude."""
    error = np.abs(got - expected)
    return np.maximum(error - slack * np.abs(expected), 0) if slack else error


def _largest(function: Callable[..., Array], *columns: list[Array]) -> list[float]:
    *starts, total = accumulate([array.size for array in columns[0]], initial=0)
    if 0 < total <= CHUNK:
        values = function(*(np.concatenate(column, axis=None) for column in columns))
        return np.maximum.reduceat(values, starts).tolist()
    return [_largest_of_one(function, arrays) for arrays in zip(*columns)]


def _largest_of_one(function: Callable[..., Array], arrays: tuple[Array, ...]) -> float:
    size = arrays[0].size
    if size <= CHUNK:
        return float(function(*arrays).max())
    if len(arrays[0]) == 1:
        return _largest_of_one(function, tuple(array[0] for array in arrays))
    rows = max(1, CHUNK * len(arrays[0]) // size)
    cuts = [slice(start, start + rows) for start in range(0, len(arrays[0]), rows)]
    return float(np.max([function(*(array[cut] for array in arrays)).max() for cut in cuts]))


def _feature_axis(tensor: Array) -> int:
    """The features of an (N, C, H, W) tensor are its channels or, with one, its last axis."""
    return 1 if tensor.shape[1] > 1 else 3


def feature_magnitudes(tensor: Array) -> Array:
    others = tuple(axis for axis in range(4) if axis != _feature_axis(tensor))
    return np.abs(tensor).max(axis=others, keepdims=True)


def most_repeats(tensor: Array, resolution: float) -> int:
    """How often one feature has the same non-zero magnitude, to a relative `resolution`."""
    most = 0
    for feature in np.abs(np.moveaxis(tensor, _feature_axis(tensor), 0)):
        values = np.sort(feature[feature > 0])
        alike = np.searchsorted(values, values * (1 + resolution), "right") - np.arange(values.size)
        most = max(most, int(alike.max(initial=0)))
    return most
