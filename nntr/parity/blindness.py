"""Tensors prove nothing if a port that ignores its input would have passed with them too."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from nntr.parity.allowance import Policy
from nntr.parity.distances import gap
from nntr.parity.evidence import Evidence
from nntr.parity.measurements import Measurements
from nntr.spec.graph import Slot
from nntr.trace.base import Array
from nntr.train.network import Network
from nntr.train.training import Training


class Passed(NamedTuple):
    """A tensor that passed, and how far from it another's values might be and pass too."""

    iteration: int
    slot: Slot
    got: Array
    margin: Array | float


def blind_port(evidence: Evidence, policy: Policy, measurements: Measurements) -> str:
    """What such a port would write, or nothing if it would fail."""

    def passed() -> Iterator[Passed]:
        return _passed(evidence, policy, measurements)

    if not any(passed()):
        return "only 0 and 1 for its probabilities"
    if all(_zeros_pass(evidence, policy, tensor) for tensor in passed()):
        return "zeros"
    if evidence.graph.model.settings.batch_size > 1:
        return "the same for every row of the batch" * _one_row_passes(evidence, passed())
    return "what an input of zeros gives" * _agree(evidence, np.zeros_like, passed())


def _passed(evidence: Evidence, policy: Policy, measurements: Measurements) -> Iterator[Passed]:
    graph, own = evidence.graph, evidence.candidate.own_layers
    for iteration, measured in enumerate(measurements.iterations):
        for key, measurement in measured.items():
            if not graph.is_computed(key) or (own and graph.slots[key].layer not in own):
                continue
            got = evidence.at(iteration).got[key]
            # A format's fixed bound is far wider than its values' rounding.
            allowed = measurement.error if policy.format_bound else measurement.allowed_errors(got)
            if key in graph.probabilities and not policy.resolves_logits(got, allowed):
                continue
            margin = allowed + np.minimum(allowed, measurement.error)
            yield Passed(iteration, graph.slots[key], got, margin)


def _zeros_pass(evidence: Evidence, policy: Policy, tensor: Passed) -> bool:
    """For a weight, it is the step that would be zero."""
    key = tensor.slot.key
    nothing = evidence.at(tensor.iteration).weights.get(key, np.float32(0))
    return bool(np.all(gap(tensor.got, np.asarray(nothing), policy.slack(key)) <= tensor.margin))


def _one_row_passes(evidence: Evidence, tensors: Iterator[Passed]) -> bool:
    rows = np.ones(evidence.graph.model.settings.batch_size, bool)  # those that could stand for all
    without_rows = []
    for tensor in tensors:
        _, slot, got, margin = tensor
        if slot.kind in ("output", "dx"):
            lowest, highest = (got - margin).max(axis=0), (got + margin).min(axis=0)
            rows &= ((lowest <= got) & (got <= highest)).reshape(len(rows), -1).all(axis=1)
            if not rows.any():
                return False
        else:
            without_rows.append(tensor._replace(got=np.empty(0)))
    row = int(np.argmax(rows))
    return _agree(evidence, lambda x: np.broadcast_to(x[row], x.shape), without_rows)


def _agree(evidence: Evidence, blind: Callable[[Array], Array], tensors: Iterable[Passed]) -> bool:
    """Train on the real input, and on its `blind` form: do these tensors come out the same?"""
    golden, graph = evidence.golden, evidence.graph
    if graph.recorded and any(tensors):  # we cannot run an opaque layer on another input
        return False
    runs = [Training(graph, golden.initial, Network(graph, np.float64)) for _ in range(2)]
    done = 0
    for iteration, slot, _, margin in tensors:
        while done <= iteration:
            feeds = golden.feeds(done)
            real = runs[0].step(feeds)
            other = runs[1].step(feeds | {key: blind(feeds[key]) for key in graph.inputs})
            done += 1
        if not np.all(np.abs(real[slot.key] - other[slot.key]) <= margin):
            return False
    return True
