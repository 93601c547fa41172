"""Seeded inputs that suit what reads them: masks, tokens, pixels and raw measurements."""

from typing import Any

import numpy as np

from nntr.spec.base import Shape
from nntr.trace.base import Array
from recorder.calls import FlatModel, Source
from recorder.framework import KerasLayer, keras
from recorder.keras_private import layers_within
from recorder.run.data import Random, pad

TRUE_SHARE = 0.7  # of a mask's values
_SAMPLE_TYPES = ("uint8", "int8", "uint16", "int16")  # pixels and sound use their whole range


def draw_whole(random: Random, flat: FlatModel, source: Source, shape: Shape) -> Array | None:
    """For an input that no embedding of ours reads. None, if nothing says what it holds."""
    if source.dtype == "bool" or source.tensor in flat.masks:
        return _draw_mask(random, shape)
    if embeddings := _hidden_embeddings(flat, source):
        tokens = min(layer.input_dim for layer in embeddings)
        x = np.floor(random.uniform(0, tokens, shape))
        if any(layer.mask_zero for layer in embeddings):
            pad(np.moveaxis(x, -1, 1), 0, whole_row=False)
        return x.astype(np.float32)
    if source.dtype in _SAMPLE_TYPES:
        values = np.iinfo(source.dtype)
        return np.floor(random.uniform(values.min, values.max + 1, shape)).astype(np.float32)
    return None


def _draw_mask(random: Random, shape: Shape) -> Array:
    """Each line allows something, because correct ports disagree on one that allows nothing."""
    draws = random.random(shape)
    allowed = draws < TRUE_SHARE
    if shape[-1] > 1:
        allowed |= draws == draws.min(axis=-1, keepdims=True)
    return allowed.astype(np.float32)


def _hidden_embeddings(flat: FlatModel, source: Source) -> list[KerasLayer]:
    """Those inside the layers that read the input. Floats are ids only if one reads them first."""
    found = []
    for reader in flat.consumers(source.tensor):
        inner = [layer for layer in layers_within(reader) if not _only_hands_on(layer)]
        found += inner if source.whole_numbers else inner[:1]
    return [layer for layer in found if isinstance(layer, keras.layers.Embedding)]


def _only_hands_on(layer: KerasLayer) -> bool:
    holders = keras.layers.TimeDistributed | keras.layers.InputLayer | keras.Sequential
    return isinstance(layer, holders | keras.Function)


def at_raw_scale(flat: FlatModel, source: Source, x: Array) -> Array:
    """Undo the scaling that the model starts with, so that `x` is what its other layers get."""
    readers = flat.consumers(source.tensor)
    if len(readers) != 1:
        return x
    [first] = readers
    if type(first) is keras.layers.Normalization and first.built and not first.invert:
        return x * np.sqrt(_floats(first.variance)) + _floats(first.mean)
    if type(first) is keras.layers.Rescaling and np.size(first.scale) == np.size(first.offset) == 1:
        return (x - _floats(first.offset)) / (_floats(first.scale) or 1)
    return x


def _floats(values: Any) -> Array:
    return np.asarray(values, np.float32)
