"""Free-running training: from a trace's first weights alone, never resynchronised."""

from collections.abc import Iterator

import numpy as np

from nntr.spec.graph import Graph, gradient_key
from nntr.trace.base import Frame, Trace
from nntr.train.network import Network
from nntr.train.optimizers import AnyOptimizer, optimizer_for


class Training:
    def __init__(
        self,
        graph: Graph,
        initial: Frame,
        network: Network | None = None,
        optimizer: AnyOptimizer | None = None,
    ) -> None:
        self.graph = graph
        self.network = network or Network(graph)
        self.optimizer = optimizer or optimizer_for(graph)
        self.weights = {key: initial[key].astype(self.network.dtype) for key in graph.weights}

    @np.errstate(all="ignore")
    def step(self, feeds: Frame) -> Frame:
        """Run one iteration, and return all its tensors."""
        frame = self.network.propagate(self.weights, feeds)
        gradients = {key: frame[gradient_key(key)] for key in self.graph.trained}
        for key, step in self.optimizer.steps(self.weights, gradients).items():
            frame[key] = self.weights[key] + step
        self.weights = {key: frame.setdefault(key, old) for key, old in self.weights.items()}
        return frame

    def follow(self, trace: Trace) -> Iterator[Frame]:
        """Train on the trace's inputs and labels, for as many iterations."""
        for iteration in range(trace.iterations):
            yield self.step(trace.feeds(iteration))
