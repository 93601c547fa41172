"""The weights, inputs and labels of a recording: the caller's, or seeded ones that reveal faults.

Only uniform draws are used, because they are the same on every processor.
"""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from nntr.errors import InputError, require
from nntr.spec.base import LayerSpec, Shape, Weight
from nntr.spec.basic import EmbeddingSpec
from nntr.spec.featurewise import PReLUSpec
from nntr.spec.recurrent import SRUSpec
from nntr.spec.spatial import Pooling2DSpec
from nntr.trace.base import Array
from recorder.translate.losses import Choice
from recorder.translate.plan import Plan

Random = np.random.Generator
SRU_DROPOUT = 0.25


def draw_weight(random: Random, spec: LayerSpec, weight: Weight, shape: Shape) -> Array:
    """`shape` is the Keras variable's."""
    if weight.role == "mask":
        if isinstance(spec, SRUSpec):
            return (random.random(shape) >= SRU_DROPOUT) / (1 - SRU_DROPOUT)
        return random.random(shape) >= weight.drop_rate
    if weight.role == "state" and spec.loops_over_time:
        return np.zeros(shape)
    if weight.is_scale:
        return random.uniform(0.5, 1.5, shape)
    if weight.role in ("bias", "state") or isinstance(spec, PReLUSpec):
        return random.uniform(0.1, 0.5, shape) * np.where(random.random(shape) < 0.5, -1, 1)
    fan_in = min(shape) if isinstance(spec, SRUSpec) else prod(shape[:-1])
    return random.uniform(-1, 1, shape) * np.sqrt(2 / (3 if spec.reads_indices else max(fan_in, 2)))


def readers(plan: Plan, name: str) -> list[LayerSpec]:
    """The layers that see a model input's values, directly or merely rearranged."""
    carriers, found = {name}, []
    for step in plan.steps.values():
        if any(x.step in carriers for x in step.inputs):
            found.append(step.spec)
            if step.spec.type in ("flatten", "reshape", "permute", "masking"):
                carriers.add(step.spec.name)
    return found


def draw_input(random: Random, plan: Plan, name: str, shape: Shape, whole: bool) -> Array:
    layers = readers(plan, name)
    if tokens := vocabulary(layers):
        reserved = any(isinstance(layer, EmbeddingSpec) and layer.mask_zero for layer in layers)
        x = np.floor(random.uniform(min(reserved, tokens - 1), tokens, shape))
        x.flat[-1] = x.flat[x.size // 2]  # a repeated index
    else:
        x = np.floor(random.uniform(0, 4, shape)) if whole else random.uniform(-1, 1, shape)
    if (padding := _padding(layers)) is not None:
        averages = any(
            isinstance(step.spec, Pooling2DSpec) and step.spec.mask_from
            for step in plan.steps.values()
        )
        pad(x, padding, whole_row=not averages)  # Keras's masked average of no step is NaN
    return x.astype(np.float32)


def scaled(plan: Plan, name: str, x: Array, scale: Array | float) -> Array:
    """A seeded input at another scale, with its padding as it was."""
    return np.where(x == _padding(readers(plan, name)), x, x * np.asarray(scale, np.float32))


def _padding(layers: list[LayerSpec]) -> float | None:
    values = (layer.padding_value() for layer in layers)
    return next((value for value in values if value is not None), None)


def vocabulary(layers: list[LayerSpec]) -> int:
    return min((layer.in_dim for layer in layers if isinstance(layer, EmbeddingSpec)), default=0)


def pad(x: Array, value: float, whole_row: bool) -> None:
    """Rows take turns: inner, leading and trailing padding, none, and nothing but padding."""
    steps = x.shape[1]
    span = max(1, steps // 3)
    kinds = [slice(span, 2 * span), slice(span), slice(-span, None), slice(0)]
    kinds += [slice(None)] * whole_row
    for row in range(len(x) if steps > 1 else 0):
        x[row, kinds[row % len(kinds)]] = value


def draw_label(random: Random, choice: Choice, shape: Shape, one_hot: bool | None) -> Array:
    if choice.sparse or (choice.categorical if one_hot is None else one_hot):
        return _one_hot(np.floor(random.uniform(0, shape[-1], shape[:-1])), shape[-1])
    if choice.categorical:  # in sixteenths, so that each row sums to exactly 1
        picks = np.floor(random.uniform(0, shape[-1], (16, *shape[:-1])))
        return _one_hot(picks, shape[-1]).mean(axis=0)
    if choice.kind == "binary_crossentropy":
        return (random.random(shape) < 0.5).astype(np.float32)
    return random.uniform(-1, 1, shape).astype(np.float32)


def _one_hot(indices: Array, classes: int) -> Array:
    return (indices[..., None] == np.arange(classes)).astype(np.float32)


def split(arrays: Mapping[str, Any], inputs: list[str], outputs: list[str]) -> tuple[Any, Any]:
    """Inputs and optional labels, each named after its layer, or x, x1, ... and y, y1, ..."""
    known: dict[str, str] = {}
    for letter, names in (("x", inputs), ("y", outputs)):
        known |= {f"{letter}{n or ''}": f"{letter}{n}" for n in range(len(names))}
        known |= {f"{letter}0": f"{letter}0"}
    known |= {name: f"y{n}" for n, name in enumerate(outputs)}
    known |= {name: f"x{n}" for n, name in enumerate(inputs)}
    for name in arrays.keys() - known.keys():
        raise InputError(f"the data has an array {name!r}; it takes {', '.join(known)}")
    given = {known[name]: array for name, array in arrays.items()}
    require(len(given) == len(arrays), "the data gives one tensor under two names")

    def listed(letter: str, names: list[str]) -> list[Any]:
        for n, name in enumerate(names):
            require(f"{letter}{n}" in given, f"the data has no array for {name}")
        return [given[f"{letter}{n}"] for n in range(len(names))]

    labelled = any(key.startswith("y") for key in given)
    return listed("x", inputs), listed("y", outputs) if labelled else None


def given_input(x: Any, tokens: int) -> Array:
    array = _finite(x)
    ids = not tokens or ((array >= 0) & (array < tokens) & (array % 1 == 0)).all()
    require(ids, f"must hold token ids from 0 to {tokens - 1}")
    return array


def given_label(y: Any, choice: Choice, shape: Shape) -> Array:
    """Axes of length one may differ from the output's. Class numbers become one-hot."""
    array = _finite(y)
    if choice.sparse and array.size * shape[-1] == prod(shape):
        array = _one_hot(given_input(array, shape[-1]), shape[-1])
    axes = [n for n in array.shape if n > 1]
    fits = axes in ([n for n in shape if n > 1], [prod(shape)])
    require(fits, f"has shape {np.shape(y)}, but the output has {shape}")
    return array.reshape(shape)


def _finite(values: Any) -> Array:
    array = np.asarray(values)
    require(array.dtype.kind in "fiub", f"holds {array.dtype}, not numbers")
    with np.errstate(over="ignore"):
        array = array.astype(np.float32)
    require(np.isfinite(array).all(), "holds a value that is not finite")
    return array
