"""Lockstep: a whole run, never resynchronised, against the golden at every iteration."""

from collections.abc import Callable, Iterable, Iterator
from itertools import dropwhile

import numpy as np
from msgspec.structs import replace

from nntr.layers.base import Forward, Weights
from nntr.layers.spatial import Pooling
from nntr.parity.allowance import Allowance, Policy
from nntr.parity.distances import distances, magnitudes
from nntr.parity.locate import causal_order, describe
from nntr.parity.measurements import Measurements
from nntr.parity.replay import Nudge
from nntr.parity.results import Mismatch
from nntr.spec.spatial import Pooling2DSpec
from nntr.trace.base import Array, Frame, Trace
from nntr.train.network import Network
from nntr.train.training import Training


def numpy_run(golden: Trace) -> Iterator[Frame]:
    return Training(golden.graph, golden.initial).follow(golden)


def first_drift(
    golden: Trace, run: Iterable[Frame], policy: Policy, measurements: Measurements
) -> Mismatch | None:
    """The first tensor of `run` that drifts too far from the golden's."""
    for iteration, (frame, measured) in enumerate(zip(run, measurements.iterations)):
        expected = golden.frame(iteration)
        for key, error, largest in _doubtful(measured, frame, expected, policy.for_drift):
            allowed, term = policy.for_drift(largest, measured[key].allowed)
            if not error <= allowed:
                return describe(
                    golden.graph,
                    "lockstep",
                    iteration,
                    key,
                    got=frame[key],
                    expected=expected[key],
                    allowed=allowed,
                    term=term,
                )
    return None


class _TiesBroken(Pooling):
    """Equal rows of a matrix product may round differently, so a maximum's tie is not certain."""

    def __init__(self, spec: Pooling2DSpec, nudge: Nudge) -> None:
        super().__init__(spec)
        self.nudge = nudge

    def forward(self, inputs: list[Array], weights: Weights, mask: Array | None) -> Forward:
        return super().forward([self.nudge(inputs[0])], weights, mask)


def is_stable(golden: Trace, last: int) -> bool:
    """Do honest runs stay well inside the bound up to iteration `last`? Only then is it binding.

    They are compared with a float64 run, not with the trace, whose drift is the thing in question.
    """
    graph, first = golden.graph, golden.weights_before(0)
    policy, order = Policy(graph), causal_order(graph)
    exact, runs = Training(graph, first, Network(graph, np.float64)), []
    computing = dropwhile(lambda node: not node.weights, graph.nodes)  # the data's ties are exact
    poolings = [node.spec for node in computing if isinstance(node.spec, Pooling2DSpec)]
    for seed, amount in enumerate((policy.precision.nudge, policy.precision.kink_nudge)):
        for way in (1, -1):
            nudge = Nudge(seed, way * amount)
            pools = {spec.name: _TiesBroken(spec, nudge) for spec in poolings}
            weights = {key: nudge(weight) for key, weight in first.items()}
            run = Training(graph, weights, Network(graph, layers=pools))
            # Optimizers that round their constants differently take slightly different steps.
            stretch = 1 + way * (amount + seed * policy.step_rounding / 8)
            rate = run.optimizer.spec.learning_rate * stretch
            run.optimizer.spec = replace(run.optimizer.spec, learning_rate=rate)
            runs.append(run)
    bound = policy.for_stable_drift
    for feeds in map(golden.feeds, range(last + 1)):
        expected = exact.step(feeds)
        for run in runs:
            strays = _doubtful(order, run.step(feeds), expected, bound)
            if not all(error <= bound(largest).size for _, error, largest in strays):
                return False
    return True


def _doubtful(
    order: Iterable[str], got: Frame, expected: Frame, bound: Callable[[float], Allowance]
) -> Iterator[tuple[str, float, float]]:
    """(key, error, largest value) of each tensor whose error is past the least that is allowed."""
    keys = [key for key in order if key in got and key in expected]
    errors = distances([got[key] for key in keys], [expected[key] for key in keys])
    least = bound(0.0).size
    for key, error in zip(keys, errors):
        if not error <= least:
            yield key, error, magnitudes([expected[key]])[0]
