"""Lockstep: a whole run, never resynchronised, against the golden at every iteration."""

from collections.abc import Iterable, Iterator

import numpy as np
from msgspec.structs import replace

from nntr.parity import tolerance as rules
from nntr.parity.locate import causal_order, describe
from nntr.parity.measure import distances, magnitudes
from nntr.parity.replay import Shake
from nntr.parity.results import Mismatch
from nntr.trace.base import Frame, Trace
from nntr.train.network import Network
from nntr.train.training import Training


def first_drift(golden: Trace, trace: Iterable[Frame], share: float = 1.0) -> Mismatch | None:
    """The first tensor of `trace` that leaves `share` of the free-run bound around the golden."""
    order = causal_order(golden.graph)
    for iteration, frame in enumerate(trace):
        expected = golden.frame(iteration)
        keys = [key for key in order if key in frame and key in expected]
        theirs = [expected[key] for key in keys]
        errors = distances([frame[key] for key in keys], theirs)
        # The bound is never below its absolute term, so most frames need no magnitudes.
        doubtful = [n for n, e in enumerate(errors) if not e <= share * rules.FREE_ABSOLUTE]
        for n, size in zip(doubtful, magnitudes([theirs[n] for n in doubtful])):
            allowed = share * rules.free_bound(size)
            if golden.format in rules.FORMAT_BOUNDS:
                allowed = max(allowed, rules.format_bound(golden.format, size))
            if not errors[n] <= allowed:
                pair = frame[keys[n]], theirs[n]
                return describe(golden.graph, "lockstep", iteration, keys[n], pair, allowed)
    return None


def numpy_run(golden: Trace) -> Iterator[Frame]:
    return Training(golden.graph, golden.initial).follow(golden)


def is_stable(golden: Trace, last: int) -> bool:
    """Do honest runs stay well inside the bound up to iteration `last`? Only then is it binding."""
    graph, rule = golden.graph, rules.STRICT.rule
    first = golden.weights_before(0)
    runs = [Training(graph, first, Network(graph, np.float64))]
    for seed, amount in enumerate((rule.shake, rule.kink_shake)):
        for way in (1, -1):
            shake = Shake(seed, way * amount)
            run = Training(graph, {key: shake(weight) for key, weight in first.items()})
            # Optimizers that round their constants differently take slightly different steps.
            stretch = 1 + way * (amount + seed * rules.step_share(run.optimizer.spec) / 8)
            rate = run.optimizer.spec.learning_rate * stretch
            run.optimizer.spec = replace(run.optimizer.spec, learning_rate=rate)
            runs.append(run)

    def offsets(run: Training) -> Iterator[Frame]:
        return (run.step(golden.feeds(iteration)) for iteration in range(last + 1))

    return not any(first_drift(golden, offsets(run), rules.ADMISSION_SHARE) for run in runs)
