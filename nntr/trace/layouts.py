"""The orders in which a tensor's values may be written: ours, Keras's, and any other."""

from itertools import permutations
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nntr.spec.base import Shape
from nntr.spec.basic import FlattenSpec, InputSpec, PermuteSpec, ReshapeSpec
from nntr.spec.graph import Graph
from nntr.spec.opaque import OpaqueSpec
from nntr.spec.spatial import Conv2DSpec
from nntr.trace.base import Array, Trace

CHANNELS_LAST = (0, 2, 3, 1)


def squeezed(shape: Shape) -> Shape:
    return tuple(n for n in shape if n != 1)


class Layout(NamedTuple):
    """The values of one or more calls, in one array."""

    sizes: Shape  # of the axes as we store them
    order: tuple[int, ...]  # in which those axes are written
    description: str = ""  # for the report; ours needs none
    flattened: bool = False  # each row is written as one axis
    calls: int = 1
    calls_at: int = 0  # how many of the written axes come before the calls

    @property
    def shape(self) -> Shape:
        """Of one call."""
        return tuple(self.sizes[axis] for axis in self.order)

    def fits(self, given: Shape) -> bool:
        """The array may be flat, and the calls may be an axis of their own or lengthen the next."""
        shape = (self.shape[0], prod(self.shape[1:])) if self.flattened else self.shape
        before, after = squeezed(shape[: self.calls_at]), squeezed(shape[self.calls_at :])
        shapes = [(self.calls * prod(shape),), (*before, self.calls, *after)]
        shapes.append((*before, self.calls * prod(after[:1]), *after[1:]))
        return squeezed(given) in map(squeezed, shapes)

    def stored(self, array: Array) -> Array:
        """The calls along the first axis, each in our order."""
        shape, at = self.shape, self.calls_at
        calls = np.moveaxis(array.reshape(*shape[:at], self.calls, *shape[at:]), at, 0)
        return calls.transpose(0, *np.argsort(self.order) + 1)

    def of_stream(self, calls: int) -> list["Layout"]:
        """Joined along time, or one call after another."""
        is_channels_first = self.order == (0, 1, 2, 3) and self.sizes[1] > 1 < self.sizes[3]
        places = [1, 3, 0] if is_channels_first else [1, 0]
        return [self._replace(calls=calls, calls_at=place) for place in places]


def our_layout(graph: Graph, key: str) -> Layout:
    shape = graph.slots[key].shape
    return Layout(shape, tuple(range(len(shape))))


def keras_layout(graph: Graph, key: str) -> Layout:
    """Ours, where the two do not differ. Weights and their gradients have only ours."""
    slot, ours = graph.slots[key], our_layout(graph, key)
    node = graph.node(slot.layer)
    if slot.kind == "dx" and key in node.derivatives[: len(node.inputs)]:
        return keras_layout(graph, node.inputs[node.derivatives.index(key)])
    if slot.kind not in ("input", "output") or (key in graph.outputs and not graph.training):
        is_moved = False
    else:
        is_moved = _channels_were_moved(graph, key)
    flattened = isinstance(node.spec, FlattenSpec)
    sizes = graph.slots[node.inputs[0]].shape if flattened else slot.shape
    if is_moved and sizes[1] > 1 and prod(sizes[2:]) > 1:
        return Layout(sizes, CHANNELS_LAST, "in Keras's layout (channels last)", flattened)
    if slot.keras_shape:
        return Layout(slot.keras_shape, tuple(range(len(slot.keras_shape))))
    return ours


def _channels_were_moved(graph: Graph, key: str) -> bool:
    """Follow the tensor back to the node that decided the order of its axes."""
    while True:
        slot = graph.slots[key]
        node = graph.node(slot.layer)
        if isinstance(node.spec, InputSpec) or slot.kind == "input":
            return graph.training or getattr(node.spec, "channels_last", False)
        if isinstance(node.spec, PermuteSpec):
            return node.spec.direction[0] == 3
        if isinstance(node.spec, OpaqueSpec | ReshapeSpec):
            return False
        key = node.inputs[0]


def other_layouts(graph: Graph, key: str) -> list[Layout]:
    """Every other order of the axes that are longer than one."""
    shape = graph.slots[key].shape
    axes = [axis for axis, n in enumerate(shape) if n > 1]
    idle = [axis for axis, n in enumerate(shape) if n == 1]
    names = ("batch", "channel", "height", "width")
    if shape[1] == 1:
        names = ("batch", "", "time", "feature")
    elif shape[2] == 1:
        names = ("batch", "channel", "", "time")
    return [
        Layout(shape, (*order, *idle), f"in the order ({', '.join(names[n] for n in order)})")
        for order in list(permutations(axes))[1:]
    ]


def keras_inputs(golden: Trace) -> list[list[Array]]:
    """Each call's inputs as `predict` takes them. A training golden has one such call."""
    graph = golden.graph
    calls = map(golden.feeds, range(1 if graph.training else golden.iterations))
    return [[_keras_input(graph, key, feeds[key]) for key in graph.inputs] for feeds in calls]


def joined_inputs(golden: Trace) -> list[Array]:
    """Each input, with its calls joined along time."""
    return [np.concatenate(calls, axis=1) for calls in zip(*keras_inputs(golden))]


def write_inputs(golden: Trace, path: Path) -> Path:
    """Raw float32: one input after another."""
    with path.open("wb") as file:
        for values in joined_inputs(golden):
            file.write(values.astype("<f4").tobytes())
    return path


def _keras_input(graph: Graph, key: str, stored: Array) -> Array:
    node = graph.node(graph.slots[key].layer)
    readers = [other.spec for other in graph.nodes if {key, node.outputs[0]} & set(other.inputs)]
    layout = keras_layout(graph, key)
    values = np.array(stored.reshape(layout.sizes).transpose(layout.order), np.float32, order="C")
    batch, channels, height, width = stored.shape
    if keras_shape := graph.slots[node.outputs[0]].keras_shape:
        shape = keras_shape
    elif channels > 1 or any(isinstance(spec, Conv2DSpec) for spec in readers):
        shape = batch, height, width, channels
    elif height > 1 or any(spec.loops_over_time for spec in readers):
        shape = batch, height, width
    else:
        shape = batch, width
    whole = getattr(node.spec, "whole_numbers", False) or any(s.reads_indices for s in readers)
    return values.reshape(shape).astype(np.int64 if whole else np.float32, copy=False)
