"""Train the plan's Keras layers, with one backward pass per iteration, and keep every tensor."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, reduce
from typing import Any

import numpy as np

from nntr.spec.graph import Graph, Node
from nntr.trace.base import Array, Frame
from recorder.framework import Tensor, keras, tf
from recorder.translate.context import keras_errors
from recorder.translate.plan import KerasWeight, Plan, Step


class Capture:
    """`feeds` holds, in Keras's layout, each input and label by the name of its step."""

    def __init__(self, plan: Plan, graph: Graph, optimizer: Any, feeds: dict[str, Array]) -> None:
        self.graph, self.optimizer, self.feeds = graph, optimizer, feeds
        self.steps = [(step, graph.node(name)) for name, step in plan.steps.items()]
        self.weights: dict[str, KerasWeight] = {
            key: weight
            for step, node in self.steps
            for key, weight in zip(node.weights.values(), step.weights, strict=True)
        }
        self.variables = list(
            {id(v): v for v in (self.weights[k].variable for k in graph.trained)}.values()
        )
        if self.variables:
            optimizer.build(self.variables)

    def initial(self) -> Frame:
        frame = self._weights()
        for step, node in self.steps:
            if node.name in self.feeds:
                value = (step.inputs or step.outputs)[0]
                frame[node.inputs[-1]] = value.stored(self.feeds[node.name])
        return frame

    def frames(self, iterations: int) -> Iterator[Frame]:
        for _ in range(iterations):
            yield self._train(self.feeds)

    def preview(self, inputs: dict[str, Array]) -> Frame:
        """The next iteration on other inputs, with the weights before it. Nothing is learned."""
        variables = [weight.variable for weight in self.weights.values()] + self.optimizer.variables
        before = [variable.numpy() for variable in variables]
        frame = self._train(self.feeds | inputs)
        for variable, value in zip(variables, before):
            variable.assign(value)
        return frame | self._weights()

    def _train(self, feeds: dict[str, Array]) -> Frame:
        iterate = self._traced
        with _unoptimized():  # Grappler takes longer than a short recording, and may reorder sums
            tensors, gradients = iterate(_constants(feeds))
        return self._frame(tensors, gradients)

    @cached_property
    def _traced(self) -> Any:
        function = tf.function(self._iterate, autograph=False)
        with keras_errors():
            return function.get_concrete_function(_constants(self.feeds))

    def _iterate(self, feeds: dict[str, Tensor]) -> tuple[dict[str, Tensor], list[Tensor]]:
        tensors: dict[str, Tensor] = {}
        # A copy of each input, whose gradient is that consumer's share.
        taps: dict[str, Tensor] = {}
        masks: dict[str, Tensor] = {}
        with tf.GradientTape() as tape:
            for step, node in self.steps:
                known = [
                    tensors[key] if key in tensors else feeds[node.name] for key in node.inputs
                ]
                given = [tf.identity(x) for x in known]
                extras = self.graph.shapes(node.derivatives[len(node.inputs) :])
                given += [tf.zeros((shape[0], shape[3])) for shape in extras]
                tape.watch(given)
                taps |= zip(node.derivatives, given)
                sources = [masks[name] for name in step.spec.mask_sources()]
                outputs = step.run(given, reduce(tf.logical_or, sources) if sources else None)
                stored = [key for key in node.outputs if key not in self.graph.unstored]
                tensors |= zip(stored, keras.tree.flatten(outputs), strict=True)
                if step.make_mask:
                    masks[node.name] = step.make_mask(given[0])
                if node.penalty:
                    tensors[node.penalty] = _penalty(step)
            total = sum(x for key, x in tensors.items() if self.graph.slots[key].kind == "loss")
        zero = tf.UnconnectedGradients.ZERO
        dxs, gradients = tape.gradient(total, (taps, self.variables), unconnected_gradients=zero)
        gradients = [tf.convert_to_tensor(gradient) for gradient in gradients]
        if self.variables:
            self.optimizer.apply(gradients, self.variables)
        return tensors | {key: tf.convert_to_tensor(dx) for key, dx in dxs.items()}, gradients

    def _frame(self, tensors: dict[str, Tensor], gradients: list[Tensor]) -> Frame:
        frame = {key: tensor.numpy() for key, tensor in tensors.items()} | self._weights()
        by_variable = {id(v): gradient.numpy() for v, gradient in zip(self.variables, gradients)}
        for step, node in self.steps:
            frame |= _converted(step, node, frame)
            for name, key in node.gradients.items():
                variable, convert = self.weights[node.weights[name]]
                frame[key] = convert(by_variable[id(variable)])
        return frame

    def _weights(self) -> Frame:
        return {key: convert(variable.numpy()) for key, (variable, convert) in self.weights.items()}


def _constants(arrays: dict[str, Array]) -> dict[str, Tensor]:
    return {name: tf.constant(array) for name, array in arrays.items()}


def _converted(step: Step, node: Node, frame: Frame) -> Frame:
    """The step's outputs and dx in nntrainer's layout."""
    pairs = [*zip(node.outputs, step.outputs), *zip(node.derivatives, step.inputs or step.outputs)]
    return {key: value.stored(np.asarray(frame[key])) for key, value in pairs}


def _penalty(step: Step) -> Tensor:
    variables = {id(weight.variable): weight.variable for weight in step.weights}.values()
    return sum(variable.regularizer(variable) for variable in variables if variable.regularizer)


@contextmanager
def _unoptimized() -> Iterator[None]:
    before = tf.config.optimizer.get_experimental_options().get("disable_meta_optimizer", False)
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": before})
