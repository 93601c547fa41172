"""A small file must not make us allocate a huge layer."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from math import prod
from typing import Any

from nntr import limits
from nntr.errors import require
from recorder.framework import KerasLayer, keras

# Room for a small excess, which is better reported as the array that is missing or too small.
_SPARE_VALUES = 1 << 20


@contextmanager
def weights_limited_to(stored_values: int) -> Iterator[None]:
    """Count each weight before Keras allocates it, so that no class needs a formula of its own."""
    add_weight, room = keras.Layer.add_weight, stored_values + _SPARE_VALUES

    def counted(layer: KerasLayer, *arguments: Any, **keywords: Any) -> Any:
        nonlocal room
        room -= abs(prod((arguments[0] if arguments else keywords.get("shape")) or ()))
        require(room >= 0, "has more weights than the file holds")
        return add_weight(layer, *arguments, **keywords)

    keras.Layer.add_weight = counted
    try:
        yield
    finally:
        keras.Layer.add_weight = add_weight


def require_modest(shape: Iterable[int | None]) -> None:
    """Of a tensor. An open size counts as 1."""
    limits.within(limits.TENSOR_VALUES, prod(size or 1 for size in shape), "values in a tensor")


def require_modest_state(layer: KerasLayer, shape: tuple[int | None, ...]) -> None:
    """A stateful layer allocates its state as it is built, before its output's size is known."""
    if hasattr(layer, "state_size"):
        positions = (
            shape[2:-1] if getattr(layer, "data_format", "") != "channels_first" else shape[3:]
        )
        require_modest([shape[0], *positions, max(keras.tree.flatten(layer.state_size))])
