"""Lockstep: a whole run, never resynchronised, against the golden at every iteration."""

from collections.abc import Iterable, Iterator

import numpy as np
from msgspec.structs import replace

from nntr.parity import tolerance as rules
from nntr.parity.local import NodeCheck
from nntr.parity.locate import causal_order, describe
from nntr.parity.measure import distances, magnitudes
from nntr.parity.replay import Shake
from nntr.parity.results import Mismatch
from nntr.trace.base import Frame, Trace
from nntr.train.network import Network
from nntr.train.training import Training


def first_drift(golden: Trace, trace: Iterable[Frame], local: NodeCheck) -> Mismatch | None:
    """The first tensor of `trace` that leaves the free-run bound around the golden.

    Drift is what comes on top of the rounding that `local` has allowed within the tensor's node.
    """
    for iteration, frame in enumerate(trace):
        expected = golden.frame(iteration)
        for key, error, bound in _doubtful(local.keys, frame, expected, 1.0):
            if not error <= (
                allowed := bound + float(local.allowed[iteration, local.columns[key]])
            ):
                pair = frame[key], expected[key]
                return describe(golden.graph, "lockstep", iteration, key, pair, allowed)
    return None


def _doubtful(
    order: list[str], got: Frame, expected: Frame, share: float
) -> Iterator[tuple[str, float, float]]:
    """(key, error, bound) of each tensor past `share` of the bound's absolute term."""
    keys = [key for key in order if key in got and key in expected]
    errors = distances([got[key] for key in keys], [expected[key] for key in keys])
    for key, error in zip(keys, errors):
        if not error <= share * rules.FREE_ABSOLUTE:
            yield key, error, share * rules.free_bound(magnitudes([expected[key]])[0])


def numpy_run(golden: Trace) -> Iterator[Frame]:
    return Training(golden.graph, golden.initial).follow(golden)


def is_stable(golden: Trace, last: int) -> bool:
    """Do honest runs stay well inside the bound up to iteration `last`? Only then is it binding.

    They are compared with a float64 run, not with the trace, whose drift is the thing in question.
    """
    graph, rule, order = golden.graph, rules.STRICT.rule, causal_order(golden.graph)
    first = golden.weights_before(0)
    exact, runs = Training(graph, first, Network(graph, np.float64)), []
    for seed, amount in enumerate((rule.shake, rule.kink_shake)):
        for way in (1, -1):
            shake = Shake(seed, way * amount)
            run = Training(graph, {key: shake(weight) for key, weight in first.items()})
            # Optimizers that round their constants differently take slightly different steps.
            stretch = 1 + way * (amount + seed * rules.step_share(run.optimizer.spec) / 8)
            rate = run.optimizer.spec.learning_rate * stretch
            run.optimizer.spec = replace(run.optimizer.spec, learning_rate=rate)
            runs.append(run)
    for feeds in map(golden.feeds, range(last + 1)):
        expected = exact.step(feeds)
        for run in runs:
            strays = _doubtful(order, run.step(feeds), expected, rules.ADMISSION_SHARE)
            if not all(error <= bound for _, error, bound in strays):
                return False
    return True
