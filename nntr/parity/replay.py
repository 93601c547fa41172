"""Recompute a candidate's tensors from its own inputs: exactly, with rounding, or with a fault."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from nntr.layers.losses import Loss
from nntr.parity.evidence import Evidence, Moment, Scope
from nntr.parity.measure import distances, magnitudes
from nntr.parity.tolerance import KINK_FACTOR, Precision
from nntr.spec.graph import Node, gradient_key
from nntr.trace.base import Array, Frame
from nntr.train.network import Network
from nntr.train.optimizers import Optimizer, optimizer_for
from nntr.train.training import Training


class Replay:
    def __init__(self, evidence: Evidence, network: Network, optimizer: Optimizer | None) -> None:
        self.evidence, self.network, self.optimizer = evidence, network, optimizer
        self.steps: Frame = {}  # of the latest update

    def frame(self, iteration: int, backward: bool) -> Frame:
        """With an optimizer, iterations must rise: its moments are rebuilt along the way."""
        while self.optimizer and self.optimizer.count < iteration:
            self._run(self.optimizer.count, backward)
        return self._run(iteration, backward)

    def _run(self, iteration: int, backward: bool) -> Frame:
        moment = self.evidence.at(iteration)
        weights = self.weights(iteration, moment)
        computed = self.propagate(weights, moment.given, backward)
        if self.optimizer:
            known, dtype = computed | moment.got, self.network.dtype
            trained = self.evidence.graph.trained
            gradients = {key: known[gradient_key(key)].astype(dtype) for key in trained}
            own = {key: weights[key].astype(dtype) for key in trained}
            self.steps = self.optimizer.steps(own, gradients)
            for key, step in self.steps.items():
                computed[key] = np.add(weights[key], step, dtype=np.float64)
        return computed

    def weights(self, iteration: int, moment: Moment) -> Frame:
        return moment.weights

    def propagate(self, weights: Frame, given: Frame, backward: bool) -> Frame:
        return self.network.propagate(weights, given, backward)


class Shake:
    """Multiplies arrays by 1 + u, with u uniform within `amount`. Its negative gives 1 - u."""

    def __init__(self, seed: int, amount: float) -> None:
        self.amount, self._random = amount, np.random.default_rng(seed)

    def __call__(self, array: Array) -> Array:
        noise = self._random.uniform(-1, 1, array.shape) * self.amount
        return (array * (1 + noise)).astype(np.result_type(array, np.float32))


class _ShakenNetwork(Network):
    shake: Shake

    def gather(self, node: Node, shares: list[Array]) -> Array:
        return super().gather(node, [self.shake(share) for share in shares])


def _plain_loop(values: Array, squared: bool = False) -> Array:
    """Add one term after another, as C does. A long float32 sum loses its small terms."""
    return np.cumsum(values * values if squared else values)[-1]


class Twin(Replay):
    """What another honest implementation might compute. x is never shaken, so ties stay ties."""

    def __init__(self, evidence: Evidence, scope: Scope, dtype: Any, seed: int, amount: float):
        graph = evidence.graph
        network = _ShakenNetwork(graph, dtype, list(scope.nodes))
        super().__init__(evidence, network, optimizer_for(graph) if scope.updates else None)
        self.shake = network.shake = Shake(seed, amount)
        for layer in network.layers:
            if isinstance(layer, Loss):
                layer.add_up = _plain_loop  # type: ignore[method-assign]
        self._read = [key for node in scope.nodes for key in node.weights.values()]
        self._drifting: Training | None = None

    def weights(self, iteration: int, moment: Moment) -> Frame:
        """A candidate that hides its weights may have trained its own, and so drifted."""
        if not moment.borrowed or self.network.dtype == np.float64:
            return moment.weights
        golden = self.evidence.golden
        if not self._drifting:
            first = {key: self.shake(weight) for key, weight in golden.weights_before(0).items()}
            self._drifting = Training(golden.graph, first)
        while self._drifting.optimizer.count < iteration:
            self._drifting.step(golden.feeds(self._drifting.optimizer.count))
        return moment.weights | {key: self._drifting.weights[key] for key in moment.borrowed}

    def propagate(self, weights: Frame, given: Frame, backward: bool) -> Frame:
        shaken = {key: self.shake(weights[key].astype(self.network.dtype)) for key in self._read}
        return super().propagate(shaken, given, backward)


class Noise:
    """How far honest implementations of one scope stray. Each twin runs only when asked for."""

    def __init__(self, evidence: Evidence, scope: Scope, rule: Precision) -> None:
        self.evidence, self.scope, self.rule = evidence, scope, rule
        self._twins: dict[tuple[int, float], tuple[Twin, int, Frame]] = {}

    def allowances(self, iteration: int, key: str, reference: Array) -> Iterator[float]:
        rule = self.rule
        for seed, amount in [(0, 0), *((s, way * rule.shake) for s in (1, 2) for way in (1, -1))]:
            twin = self._frame(iteration, np.float32, seed, amount)
            yield rule.noise_factor * distances([twin[key]], [reference])[0]
        # A mirrored pair cancels wherever the node is smooth. What remains is a kink, such as a
        # relu within rounding of zero, where both sides are honest.
        for seed in (3, 4):
            up, down = (
                self._frame(iteration, np.float64, seed, way * rule.kink_shake) for way in (1, -1)
            )
            yield KINK_FACTOR * magnitudes([up[key] + down[key] - 2 * reference])[0]

    def _frame(self, iteration: int, dtype: Any, seed: int, amount: float) -> Frame:
        if (seed, amount) not in self._twins:
            self._twins[seed, amount] = Twin(self.evidence, self.scope, dtype, seed, amount), -1, {}
        twin, latest, frame = self._twins[seed, amount]
        if latest != iteration:
            frame = twin.frame(iteration, self.scope.backward)
            self._twins[seed, amount] = twin, iteration, frame
        return frame
