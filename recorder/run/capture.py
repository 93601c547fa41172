"""Run the plan's Keras layers, and keep every tensor in nntrainer's layout."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import numpy as np

from nntr.spec.graph import Graph
from nntr.trace.base import Array, Frame
from recorder.framework import Tensor, keras, tf
from recorder.translate.context import keras_errors
from recorder.translate.plan import KerasWeight, Plan

Tensors = dict[str, Tensor]


class Capture:
    """`feeds` holds, in Keras's layout, each input and label by the name of its step."""

    def __init__(self, plan: Plan, graph: Graph, feeds: dict[str, Array]) -> None:
        self.graph, self.feeds = graph, feeds
        self.steps = [(step, graph.node(name)) for name, step in plan.steps.items()]
        self.weights: dict[str, KerasWeight] = {
            key: weight
            for step, node in self.steps
            for key, weight in zip(node.weights.values(), step.weights, strict=True)
        }
        self._traced: Any = None

    def initial(self) -> Frame:
        return self._initial(self.feeds)

    def frames(self, iterations: int) -> Iterator[Frame]:
        raise NotImplementedError

    def preview(self, inputs: dict[str, Array]) -> Frame:
        """The first iteration on other inputs, with the weights before it. Nothing is changed."""
        before = [(variable, variable.numpy()) for variable in self._changing_variables()]
        frame = self._run(self._first_feeds(inputs))
        for variable, value in before:
            variable.assign(value)
        return frame | self._weights()

    def _first_feeds(self, inputs: dict[str, Array]) -> dict[str, Array]:
        return self.feeds | inputs

    def _changing_variables(self) -> list[Any]:
        return [weight.variable for weight in self.weights.values()]

    def _iterate(self, feeds: Tensors) -> Tensors:
        """One iteration, by slot key. It is traced once."""
        raise NotImplementedError

    def _forward(self, feeds: Tensors, watch: Callable[[Any], None]) -> tuple[Tensors, Tensors]:
        """Every output, and by its dx a copy of each input, whose gradient is that node's share."""
        tensors: Tensors = {}
        taps: Tensors = {}
        masks: Tensors = {}
        for step, node in self.steps:
            known = [tensors.get(key, feeds.get(key, feeds.get(node.name))) for key in node.inputs]
            given = [tf.identity(x) for x in known]
            extras = self.graph.shapes(node.derivatives[len(node.inputs) :])
            given += [tf.zeros((shape[0], shape[3])) for shape in extras]
            watch(given)
            taps |= zip(node.derivatives, given)
            sources = [masks[name] for name in step.spec.mask_sources()]
            outputs = step.run(given, reduce(tf.logical_or, sources) if sources else None)
            stored = [key for key in node.outputs if key not in self.graph.unstored]
            tensors |= zip(stored, keras.tree.flatten(outputs), strict=True)
            if step.make_mask:
                masks[node.name] = step.make_mask(given[0])
        return tensors, taps

    def _run(self, feeds: dict[str, Array]) -> Frame:
        constants = {name: tf.constant(array) for name, array in feeds.items()}
        if self._traced is None:
            function = tf.function(self._iterate, autograph=False)
            with keras_errors():
                self._traced = function.get_concrete_function(constants)
        with _unoptimized():  # Grappler takes longer than a short recording, and may reorder sums
            frame = {key: np.asarray(x) for key, x in self._traced(constants).items()}
        for step, node in self.steps:
            values = [*step.outputs, *(step.inputs or step.outputs)]
            for key, value in zip(node.outputs[: len(step.outputs)] + node.derivatives, values):
                if key in frame:
                    frame[key] = value.stored(frame[key])
        return frame

    def _initial(self, feeds: dict[str, Array]) -> Frame:
        frame = self._weights()
        for step, node in self.steps:
            if node.name in feeds:
                value = (step.inputs or step.outputs)[0]
                frame[node.inputs[-1]] = value.stored(feeds[node.name])
        return frame

    def _weights(self) -> Frame:
        return {key: convert(variable.numpy()) for key, (variable, convert) in self.weights.items()}


@contextmanager
def _unoptimized() -> Iterator[None]:
    before = tf.config.optimizer.get_experimental_options().get("disable_meta_optimizer", False)
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": before})
