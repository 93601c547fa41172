"""Run the plan's Keras layers as `predict` does, one call after another."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from nntr.errors import InputError
from nntr.spec.graph import Graph
from nntr.spec.model import Model
from nntr.spec.opaque import OpaqueSpec
from nntr.spec.recurrent import SequenceSpec
from nntr.trace.base import Array, Frame
from recorder.framework import Tensor, tf
from recorder.observer import Seen, observe
from recorder.run.capture import Capture
from recorder.run.inference_setup import InferenceSetup

NUDGED_RUNS = 2
AGREEMENT = 1e-4  # of an output's largest value, between our translation and Keras's own run
PROBED_FROM = 16  # steps; a shorter run neither forgets its start nor turns chaotic


class DiffersFromKeras(InputError):
    """The layers that we translated do not continue an opaque layer as Keras does."""


class InferenceCapture(Capture):
    def __init__(self, setup: InferenceSetup) -> None:
        super().__init__(setup.plan, setup.graph, setup.x)
        self.setup, self.opaque_tensors = setup, setup.context.opaque_tensors
        self.rounding: dict[int, float] = {}  # by tensor, of the opaque layers and the outputs
        self.probes: Frame = {}  # the first call's dx of long recurrent layers, for `weaknesses`

    def initial(self) -> Frame:
        return self._initial(self.setup.call_inputs(self.feeds)[0])

    def frames(self, iterations: int) -> Iterator[Frame]:
        calls = self.setup.call_inputs(self.feeds)
        runs = self._observed(calls)
        self._measure_rounding(calls, runs)
        for number, (inputs, seen) in enumerate(zip(calls, runs)):
            frame = self._run(inputs | self._recorded(seen))
            if not number:
                self.probes = {key: frame[key] for key in frame if key in self.graph.unstored}
            if self.opaque_tensors:
                self._require_agreement(frame, seen)
            yield frame

    def with_rounding(self, model: Model) -> Model:
        """After `frames`: the model, with the rounding of each opaque layer filled in."""

        def measured(name: str) -> tuple[float, ...]:
            return tuple(float(f"{self.rounding[n]:.2g}") for n in self.opaque_tensors[name])

        layers = tuple(
            replace(spec, rounding=measured(spec.name)) if isinstance(spec, OpaqueSpec) else spec
            for spec in model.layers
        )
        return replace(model, layers=layers)

    def _first_feeds(self, inputs: dict[str, Array]) -> dict[str, Array]:
        [first] = calls = self.setup.call_inputs(self.feeds | inputs)[:1]
        return first | self._recorded(self._observed(calls)[0])

    def _iterate(self, feeds: dict[str, Tensor]) -> dict[str, Tensor]:
        probed = [node for _, node in self.steps if _is_long(self.graph, node.name)]
        if not probed:
            return self._forward(feeds, lambda tensors: None)[0]
        with tf.GradientTape(persistent=True) as tape:
            tensors, taps = self._forward(feeds, tape.watch)
        for node in probed:
            y, dx = tensors[node.outputs[0]], node.derivatives[0]
            tensors[dx] = tape.gradient(y, taps[dx], tf.ones_like(y) / y.shape[0])
        return tensors

    def _observed(self, calls: list[dict[str, Array]], seed: int | None = None) -> list[Seen]:
        """Keras's own run is needed only for opaque layers."""
        if not self.opaque_tensors:
            return [Seen({}, set(), set())] * len(calls)
        return observe(self.setup.flat, [list(inputs.values()) for inputs in calls], seed)

    def _recorded(self, seen: Seen) -> dict[str, Array]:
        return {
            key: seen.values[tensor]
            for name, tensors in self.opaque_tensors.items()
            for key, tensor in zip(self.graph.node(name).inputs[-len(tensors) :], tensors)
        }

    def _measure_rounding(self, calls: list[dict[str, Array]], exact: list[Seen]) -> None:
        watched = [tensor for tensors in self.opaque_tensors.values() for tensor in tensors]
        self.rounding = dict.fromkeys(watched + self.setup.flat.outputs, 0.0)
        for seed in range(NUDGED_RUNS if watched else 0):
            for one, other in zip(exact, self._observed(calls, seed)):
                for tensor, most in self.rounding.items():
                    moved = np.abs(one.values[tensor] - other.values[tensor]).max()
                    self.rounding[tensor] = max(most, float(moved))

    def _require_agreement(self, frame: Frame, seen: Seen) -> None:
        for key, tensor in zip(self.graph.outputs, self.setup.flat.outputs):
            theirs = seen.values[tensor].ravel()
            error, largest = np.abs(frame[key].ravel() - theirs).max(), np.abs(theirs).max()
            # A random layer would move between the nudged runs, and pass for rounding.
            if self.rounding[tensor] > 100 * AGREEMENT * largest:
                raise InputError(f"{key} is random or chaotic in Keras, so no golden can hold it")
            if error > AGREEMENT * largest + 10 * self.rounding[tensor]:
                raise DiffersFromKeras(
                    f"{key} cannot be recorded: after an opaque layer, ours differ from Keras's"
                )


def _is_long(graph: Graph, name: str) -> bool:
    node = graph.node(name)
    return isinstance(node.spec, SequenceSpec) and graph.shapes(node.inputs)[0][2] >= PROBED_FROM
