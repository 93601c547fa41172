"""A candidate with fewer rows or steps than an inference golden is judged on as many of them."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from nntr.errors import InputError
from nntr.parity.verdict import judge
from nntr.spec.base import LayerSpec, Shape
from nntr.spec.basic import InputSpec
from nntr.spec.graph import Graph
from nntr.trace.base import INITIAL, Frame, MemoryTrace, Trace
from nntr.trace.layouts import keras_layout, our_layout, squeezed


class Shortened(NamedTuple):
    golden: Trace | None  # None if the part that is given depends on the part that is not
    detail: str


def shortened(golden: Trace, key: str, given: Shape) -> Shortened | None:
    """None unless an array of this shape is the first rows or steps of the tensor."""
    graph = golden.graph
    if graph.training or len(given) < 2 or 0 in given:
        return None
    all_rows = graph.model.settings.batch_size
    for rows, steps, all_steps in _extents(golden, key, given):
        parts = [f"{rows} of the golden's {all_rows} rows"] * (rows < all_rows)
        parts += [f"{steps} of the golden's {all_steps} steps"] * (steps < all_steps)
        if parts and rows <= all_rows and steps <= all_steps:
            return Shortened(_cut_to(golden, key, rows, steps, all_steps), " and ".join(parts))
    return None


def _extents(golden: Trace, key: str, given: Shape) -> Iterator[tuple[int, int, int]]:
    """The rows and steps that the shape may stand for, with the steps that the tensor has."""
    graph = golden.graph
    all_rows, *sizes = keras_layout(graph, key).shape
    for row in (sizes, our_layout(graph, key).shape[1:]):
        if squeezed(given[1:]) == squeezed(tuple(row)):
            yield given[0], 1, 1
    if graph.carries_state:  # fewer steps are fewer calls
        if given[-1] == sizes[-1] and len(given) > 2:
            yield given[0], 1, 1
    elif steps := _steps(graph, key):
        features = squeezed(tuple(sizes))[1:]
        if squeezed(given[2:]) == features and (given[1] > 1 or len(given) > 2):
            yield given[0], given[1], steps
        if (
            squeezed(given[1:]) == features
            and given[0] > 1
            and (all_rows == 1 or given[0] == steps)
        ):
            yield 1, given[0], steps


def _steps(graph: Graph, key: str) -> int:
    """The length of the first of Keras's axes between the batch and the features, or 0."""
    return next((n for n in keras_layout(graph, key).shape[1:-1] if n > 1), 0)


def _cut_to(golden: Trace, key: str, rows: int, steps: int, all_steps: int) -> Trace | None:
    """Cutting steps is sound only if the cut golden still follows from its own input."""
    if steps == all_steps:
        return _cut(golden, rows, 0, 0)
    length = _steps(golden.graph, golden.graph.inputs[0])
    for kept in dict.fromkeys((length - all_steps + steps, length * steps // all_steps)):
        try:
            cut = _cut(golden, rows, length, kept)
            fits = (_steps(cut.graph, key) or 1) == steps
            if fits and not cut.graph.recorded and not judge(cut).result.findings:
                return cut
        except ValueError:  # the model has no such length
            continue
    return None


def _cut(golden: Trace, rows: int, length: int, kept: int) -> Trace:
    def section(spec: LayerSpec) -> LayerSpec:
        shape = spec.keras_shape if isinstance(spec, InputSpec) else ()
        if len(shape) == 2 and shape[0] == length and kept > 0:
            return replace(spec, keras_shape=(kept, shape[1]), input_shape=(1, kept, shape[1]))
        return spec

    model = golden.graph.model
    settings = replace(model.settings, batch_size=rows)
    graph = Graph(replace(model, settings=settings, layers=tuple(map(section, model.layers))))

    def frame(iteration: int) -> Frame:
        whole = golden.frame(iteration)
        cut = {key: whole[key][tuple(map(slice, graph.slots[key].shape))] for key in whole}
        if any(cut[key].shape != graph.slots[key].shape for key in cut):
            raise InputError("a tensor grows as the input shrinks")
        return cut

    frames = [frame(call) for call in range(golden.iterations)]
    return MemoryTrace(golden.name, graph, frame(INITIAL), frames)
