"""What an inference golden holds: its sizes, its calls, and its seeded data."""

import re
from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
from msgspec.structs import replace

from nntr import limits
from nntr.errors import require
from nntr.spec.base import Shape
from nntr.spec.graph import Graph
from nntr.spec.model import Model, Settings, SGDSpec
from nntr.spec.recurrent import SequenceSpec
from nntr.trace.base import Array, iteration_slots
from recorder.calls import FlatModel, Source
from recorder.observer import stateful_loops
from recorder.run import data
from recorder.run.inference_data import at_raw_scale, draw_whole
from recorder.run.options import RecordOptions
from recorder.run.preparation import Setup
from recorder.translate.model import sections
from recorder.translate.plan import Value, natural

# Rows x steps per parameter of a recurrent unit. With that many, a port's outputs show its weights.
SAMPLES_PER_PARAMETER = 4
SEEDED_BYTES = 20_000_000  # open sizes grow no further than this
FEWEST_CALLS, MOST_CALLS = 4, 256  # of a seeded stream
ROW_SCALES = (1, 0.3, 2, 0.1)  # in turn: large rows reach the curves' ends, small ones the biases


class InferenceSetup(Setup):
    """`x` holds each input's whole stream, with the calls joined along time."""

    calls = 1

    def call_inputs(self, x: dict[str, Array]) -> list[dict[str, Array]]:
        parts = {name: np.split(stream, self.calls, axis=1) for name, stream in x.items()}
        return [{name: parts[name][n] for name in x} for n in range(self.calls)]

    def _shapes_of(self, xs: list[Any]) -> list[Shape]:
        """A stream that is longer than a stateful model's window becomes successive calls."""
        shapes = super()._shapes_of(xs)
        window = self.options.time or self.flat.sources[0].shape[1]
        if not (_is_stateful(self.flat) and window and all(len(shape) > 1 for shape in shapes)):
            return shapes
        self.calls, rest = divmod(shapes[0][1], window)
        require(not rest, f"{shapes[0][1]} steps are no whole number of calls of {window} steps")
        for source, shape in zip(self.flat.sources, shapes):
            require(
                not shape[1] % self.calls, f"{source.name} does not split into {self.calls} calls"
            )
        return [(batch, steps // self.calls, *rest) for batch, steps, *rest in shapes]

    def _describe(self, outputs: list[Value], names: list[str], batch: int) -> Model:
        # The model's output is stored as Keras orders it.
        ends = [
            self.plan.arranged(y, natural(len(y.shape))) if y.order != sorted(y.order) else y
            for y in outputs
        ]
        settings = Settings(
            batch_size=batch,
            trace="inference",
            input_layers=tuple(names) if len(names) > 1 else (),
            output_layers=tuple(y.reference for y in ends),
            output_names=self._output_keys(),
        )
        return Model(settings, SGDSpec(), sections(self.plan, {}, learning=False))

    def _output_keys(self) -> tuple[str, ...]:
        """Those of a dict of outputs, which Keras sorts. The INI takes only plain names."""
        keys = self.flat.output_names
        if set(keys) <= {call.operation.name for call in self.flat.calls} or len(keys) < 2:
            return ()
        self.plan.note(f"In a list or a flat file, the outputs go in the order {', '.join(keys)}.")
        return tuple(keys) if all(re.fullmatch(r"[\w./-]+", key) for key in keys) else ()

    def _seeded_input(self, name: str, shape: Shape, source: Source) -> Array:
        options, stateful = self.options, self.graph.carries_state
        require(stateful or options.calls in (None, 1), "several calls need a stateful model")
        if stateful:
            wanted = min(max(_shortfall(self.graph), FEWEST_CALLS), MOST_CALLS)
            self.calls = options.calls or max(2, min(wanted, SEEDED_BYTES // _bytes(self.graph)))
            limits.within(limits.ITERATIONS, self.calls, "calls")
        shape, tokens = (shape[0], shape[1] * self.calls, *shape[2:]), self._vocabulary(name)
        if not tokens and (x := draw_whole(self.random, self.flat, source, shape)) is not None:
            return x
        x = super()._seeded_input(name, shape, source)
        if source.whole_numbers or tokens:
            return x
        scales = np.resize(ROW_SCALES, len(x)).reshape(-1, *[1] * (x.ndim - 1))
        return at_raw_scale(self.flat, source, data.scaled(self.plan, name, x, scales))


def revealing_setup(
    flat: FlatModel, options: RecordOptions, make: Callable[[RecordOptions], InferenceSetup]
) -> InferenceSetup:
    """Grow the open sizes of seeded data: the rows or, if the model fixes those, the steps."""
    setup = make(options)
    graph, first = setup.graph, flat.sources[0].shape
    given = any(each is not None for each in (options.x, options.data, options.input_shape))
    times = min(_shortfall(graph), SEEDED_BYTES // _bytes(graph))
    if given or graph.carries_state or times < 2:
        return setup
    batch, steps, *_ = next(iter(setup.x.values())).shape
    taken = {size for slot in graph.slots.values() for size in slot.shape}

    def unused(least: int) -> int:
        return next(size for size in count(least) if size not in taken)

    if not options.batch and not any(source.shape[0] for source in flat.sources):
        return make(replace(options, batch=unused(batch * times)))
    if not options.time and first[1] is None:
        return make(replace(options, time=unused(steps * times)))
    return setup


def _is_stateful(flat: FlatModel) -> bool:
    return any(stateful_loops(call.layer) for call in flat.calls)


def _shortfall(graph: Graph) -> int:
    """How many times its rows x steps the neediest recurrent layer wants."""
    factors = [1]
    for node in graph.nodes:
        if isinstance(node.spec, SequenceSpec):
            batch, _, steps, features = graph.slots[node.inputs[0]].shape
            parameters = len(node.spec.gates()) * (features + node.spec.unit + 2)
            factors.append(-(-SAMPLES_PER_PARAMETER * parameters // (batch * steps)))
    return max(factors)


def _bytes(graph: Graph) -> int:
    """Of one call's inputs and outputs."""
    slots = [*iteration_slots(graph), *(graph.slots[key] for key in graph.inputs)]
    return 4 * sum(slot.size for slot in slots)
