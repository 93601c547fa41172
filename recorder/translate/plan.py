"""The plan of a recording: one step per INI section, with the Keras code that computes it."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from nntr.errors import InputError, require
from nntr.spec import basic
from nntr.spec.base import LayerSpec, Shape
from nntr.spec.ini_reader import RESERVED
from nntr.spec.opaque import four_axes
from nntr.trace.base import Array
from recorder.framework import Tensor

Run = Callable[[list[Tensor], Tensor], Any]  # (inputs, mask) -> outputs, in Keras's layout
AxisMap = tuple[int | None, ...]  # the Keras axis that each of C, H and W holds
SEQUENCE: AxisMap = (None, 1, 2)


def natural(rank: int) -> AxisMap:
    """Keras's axes in their own order, filled from the right."""
    require(2 <= rank <= 4, f"tensors of rank {rank} are not implemented")
    return (None,) * (4 - rank) + tuple(range(1, rank))


def axes_as_they_are(rank: int) -> AxisMap:
    """A rank that no layer of ours takes has no map: its values are stored in Keras's order."""
    return natural(rank) if 2 <= rank <= 4 else ()


class Value(NamedTuple):
    """A tensor between two steps."""

    step: str
    output: int
    shape: Shape  # in Keras
    axes: AxisMap
    mask: tuple[str, ...] = ()  # the steps whose padding masks it carries
    columns: Array | None = None  # the Keras column of each stored one, after a flatten
    logits: "Value | None" = None  # what a final sigmoid or softmax was applied to

    def stored(self, array: Array) -> Array:
        """From Keras's layout to nntrainer's."""
        if not self.axes:
            return array.reshape(self.stored_shape)
        if self.columns is not None:
            return array[:, self.columns]
        return array.transpose(0, *filter(None, self.axes)).reshape(self.stored_shape)

    @property
    def stored_shape(self) -> Shape:
        if not self.axes:
            return four_axes(self.shape)
        return self.shape[0], *(self.shape[axis] if axis else 1 for axis in self.axes)

    @property
    def reference(self) -> str:
        return f"{self.step}({self.output})" if self.output else self.step

    @property
    def order(self) -> list[int]:
        """The axes that decide where a value lies in memory."""
        return [axis for axis in self.axes if axis and self.shape[axis] > 1]


class KerasWeight(NamedTuple):
    """A weight of the INI, and how to cut it (or its gradient) from a Keras variable."""

    variable: Any
    convert: Callable[[Array], Array] = np.asarray


class Step(NamedTuple):
    spec: LayerSpec
    run: Run
    inputs: list[Value]
    outputs: list[Value]
    weights: list[KerasWeight]  # in the order of the INI's weights
    make_mask: Callable[[Tensor], Tensor] | None


class Plan:
    def __init__(self) -> None:
        self.steps: dict[str, Step] = {}
        self.changes: list[str] = []  # how the golden differs from the model as given
        self._taken = set(RESERVED)
        self._owners: dict[int, str] = {}  # the first step to use each variable
        self._moved: dict[tuple[str, int, AxisMap], Value] = {}

    def note(self, change: str) -> None:
        if change not in self.changes:
            self.changes.append(change)

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Forget the steps and notes of a translation that gives up half way."""
        steps, changes = len(self.steps), len(self.changes)
        try:
            yield
        except InputError:
            dropped = {self.steps.popitem()[0] for _ in range(len(self.steps) - steps)}
            del self.changes[changes:]
            self._taken -= {name.lower() for name in dropped}
            self._owners = {v: name for v, name in self._owners.items() if name not in dropped}
            self._moved = {key: x for key, x in self._moved.items() if x.step not in dropped}
            raise

    def fresh_name(self, wanted: str) -> str:
        """A name that nntrainer's loader accepts, and that no other section has."""
        stem = re.sub(r"[^A-Za-z0-9_.-]", "_", wanted)
        name = stem = stem if stem[:1].isalnum() else f"layer{stem}"
        number = 0
        while name.lower() in self._taken:
            number += 1
            name = f"{stem}_{number}"
        self._taken.add(name.lower())
        return name

    def add(
        self,
        spec: LayerSpec,
        run: Run,
        inputs: list[Value],
        outputs: Sequence[tuple[Shape, AxisMap]],
        weights: list[KerasWeight] | None = None,
        make_mask: Callable[[Tensor], Tensor] | None = None,
    ) -> list[Value]:
        name = self.fresh_name(spec.name)
        spec = replace(spec, name=name, input_layers=tuple(x.reference for x in inputs))
        if weights and (owner := self._owners.setdefault(id(weights[0].variable), name)) != name:
            spec = replace(spec, shared_from=owner)
        values = [Value(name, n, tuple(shape), axes) for n, (shape, axes) in enumerate(outputs)]
        self.steps[name] = Step(spec, run, inputs, values, weights or [], make_mask)
        return values

    def arranged(self, x: Value, axes: AxisMap | None = None) -> Value:
        """`x` with these axes (by default, its natural ones), through one more node if need be."""
        axes = axes or natural(len(x.shape))
        if x.axes == axes:
            return x
        if (x.step, x.output, axes) not in self._moved:
            spec: LayerSpec = basic.FlattenSpec(name=f"{x.step}_flat")
            if axes != natural(2):
                idle = [n for n, axis in enumerate(x.axes, 1) if axis is None]
                direction = tuple(x.axes.index(axis) + 1 if axis else idle.pop(0) for axis in axes)
                spec = basic.PermuteSpec(name=f"{x.step}_permute", direction=direction)
            [self._moved[x.step, x.output, axes]] = self.add(
                spec, unchanged, [x], [(x.shape, axes)]
            )
        return self._moved[x.step, x.output, axes]._replace(mask=x.mask, logits=x.logits)


def unchanged(inputs: list[Tensor], mask: Tensor) -> Tensor:
    return inputs[0]
