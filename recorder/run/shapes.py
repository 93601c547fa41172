"""Give a model's open batch and time sizes values."""

from itertools import count
from typing import Any

from nntr.errors import require
from nntr.spec.base import Shape
from recorder.calls import FlatModel

LEAST_BATCH, LEAST_STEPS = 5, 7  # a row for each kind of padding, and room for it


def input_shapes(
    flat: FlatModel, given: list[Any] | None, batch: int | None, time: int | None
) -> list[Shape]:
    """`given` shapes must fit the model. `batch` and `time` replace even sizes that it fixes."""
    if given is not None:
        require(
            len(given) == len(flat.sources),
            f"the model has {len(flat.sources)} inputs, not {len(given)}",
        )
        for source, shape in zip(flat.sources, given):
            fits = len(shape) == len(source.shape) and min(shape) > 0
            fits = fits and all(n in (None, m) for n, m in zip(source.shape[1:], shape[1:]))
            require(fits, f"the input {source.name} has shape {source.shape}, not {tuple(shape)}")
            require(batch in (None, shape[0]), f"batch={batch}, but {source.name} is {shape}")
            timed = _is_sequence(flat, source.tensor, len(shape))
            require(not timed or time in (None, shape[1]), f"time={time} cannot change {shape}")
        require(len({shape[0] for shape in given}) == 1, "the inputs have different batch sizes")
        return [tuple(map(int, shape)) for shape in given]

    # Sizes that differ from all the others let no swapped axis pass.
    taken = {n for source in flat.sources for n in source.shape}
    taken |= {getattr(call.layer, "units", None) for call in flat.calls}
    fixed = next((source.shape[0] for source in flat.sources if source.shape[0]), None)
    batch = batch or fixed or next(n for n in count(LEAST_BATCH) if n not in taken)
    steps = time or next(n for n in count(_steps_needed(flat)) if n not in taken | {batch})
    shapes = []
    for source in flat.sources:
        require(
            source.shape[-1] or len(source.shape) == 2, f"the input {source.name} has an open width"
        )
        sizes = [n or steps for n in source.shape[1:]]
        if time and _is_sequence(flat, source.tensor, len(source.shape)):
            sizes[0] = time
        shapes.append((batch, *sizes))
    return shapes


def _is_sequence(flat: FlatModel, tensor: int, rank: int) -> bool:
    return rank == 3 or any(type(layer).__name__ == "Embedding" for layer in flat.consumers(tensor))


def _steps_needed(flat: FlatModel) -> int:
    """Enough that every window fits, and LEAST_STEPS remain after the last."""
    steps = LEAST_STEPS
    for call in reversed(flat.calls):
        layer = call.layer
        if size := getattr(layer, "kernel_size", None) or getattr(layer, "pool_size", None):
            reach = (size[0] - 1) * getattr(layer, "dilation_rate", (1,))[0] + 1
            steps = (steps - 1) * layer.strides[0] + reach
        elif type(layer).__name__ == "Cropping1D":
            steps += sum(layer.cropping)
    return steps
