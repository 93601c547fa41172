"""Train the plan's Keras layers, with one backward pass per iteration."""

from collections.abc import Iterator
from typing import Any

from nntr.spec.graph import gradient_key
from nntr.trace.base import Frame
from recorder.framework import Tensor, tf
from recorder.run.capture import Capture, Tensors
from recorder.run.training_setup import TrainingSetup
from recorder.translate.plan import Step


class TrainingCapture(Capture):
    def __init__(self, setup: TrainingSetup) -> None:
        super().__init__(setup.plan, setup.graph, setup.x | setup.y)
        self.optimizer = setup.optimizer
        trained = (self.weights[key].variable for key in self.graph.trained)
        self.variables = list({id(variable): variable for variable in trained}.values())
        if self.variables:
            self.optimizer.build(self.variables)

    def frames(self, iterations: int) -> Iterator[Frame]:
        for _ in range(iterations):
            frame = self._run(self.feeds) | self._weights()
            for key in self.graph.trained:
                frame[gradient_key(key)] = self.weights[key].convert(frame[gradient_key(key)])
            yield frame

    def _changing_variables(self) -> list[Any]:
        return super()._changing_variables() + self.optimizer.variables

    def _iterate(self, feeds: Tensors) -> Tensors:
        with tf.GradientTape() as tape:
            tensors, taps = self._forward(feeds, tape.watch)
            tensors |= {node.penalty: _penalty(step) for step, node in self.steps if node.penalty}
            total = sum(x for key, x in tensors.items() if self.graph.slots[key].kind == "loss")
        zero = tf.UnconnectedGradients.ZERO
        dxs, gradients = tape.gradient(total, (taps, self.variables), unconnected_gradients=zero)
        gradients = [tf.convert_to_tensor(gradient) for gradient in gradients]
        if self.variables:
            self.optimizer.apply(gradients, self.variables)
        by_variable = dict(zip(map(id, self.variables), gradients))
        for key in self.graph.trained:
            tensors[gradient_key(key)] = by_variable[id(self.weights[key].variable)]
        return tensors | {key: tf.convert_to_tensor(dx) for key, dx in dxs.items()}


def _penalty(step: Step) -> Tensor:
    variables = {id(weight.variable): weight.variable for weight in step.weights}.values()
    return sum(variable.regularizer(variable) for variable in variables if variable.regularizer)
