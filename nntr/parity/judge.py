"""Put the checks together into one verdict."""

from collections.abc import Iterable
from itertools import compress, groupby
from typing import NamedTuple

import numpy as np

from nntr.errors import require
from nntr.parity.evidence import Evidence
from nntr.parity.local import NodeCheck
from nntr.parity.locate import describe
from nntr.parity.lockstep import first_drift, is_stable, numpy_run
from nntr.parity.measure import distances
from nntr.parity.results import Finding, Mismatch, Result
from nntr.parity.tolerance import FORMAT_BOUNDS, STRICT, Tolerance, round_up
from nntr.spec.basic import Input
from nntr.trace.base import INITIAL, Array, Frame, Trace, initial_slots

ECHO_VALUES = 32  # fewer values than this can agree to the last bit by chance


class Verdict(NamedTuple):
    result: Result
    check: NodeCheck  # the measurements behind the result


@np.errstate(all="ignore")
def judge(golden: Trace, candidate: Trace | None = None, tolerance: Tolerance = STRICT) -> Verdict:
    """Judge the candidate against the golden; with no candidate, the golden against NumPy."""
    if candidate is None:
        return _judge(golden, golden, numpy_run(golden), tolerance)
    require(
        candidate.iterations <= golden.iterations,
        f"{candidate.name}: holds {candidate.iterations} iterations, "
        f"but the golden has {golden.iterations}",
    )
    verdict = judge(golden)
    if verdict.result.status == "mismatch":
        verdict.result.notes.append("The golden itself is wrong, so the candidate was not judged.")
    else:
        frames = map(candidate.frame, range(candidate.iterations))
        verdict = _judge(golden, candidate, frames, tolerance)
        verdict.result.judged_against = "golden"
        verdict.result.echo = _echoes(golden, candidate)
    verdict.result.candidate = candidate.name
    return verdict


def _judge(
    golden: Trace, subject: Trace, free_run: Iterable[Frame], tolerance: Tolerance
) -> Verdict:
    result = Result(golden=golden.name, iterations=subject.iterations)
    check = NodeCheck(Evidence(golden, subject), tolerance)
    lone = _anchor(golden, subject, tolerance)
    if not lone:
        check.run()
        _tally(result, check)
        result.findings = _findings(check) if check.mismatches else []
    if not (lone or result.findings):
        lone = _lockstep(result, check, free_run)
    if lone:
        finding = Finding(layer=lone.layer, mismatches=[lone], still_correct=[], suspects=[])
        result.findings = [finding]
    if result.findings:
        result.first = result.findings[0].mismatches[0]
    else:
        result.status = "inconclusive" if result.inconclusive_layers else "pass"
        result.passed = result.status == "pass"
    return Verdict(result, check)


def _anchor(golden: Trace, subject: Trace, tolerance: Tolerance) -> Mismatch | None:
    """The subject must start from the golden's inputs, labels and weights, all of them finite."""
    keys = [slot.key for slot in initial_slots(golden.graph) if slot.key in subject.initial]
    got = [subject.initial[key].astype(np.float32, copy=False) for key in keys]
    expected = [golden.initial[key] for key in keys]
    slack = 0.0 if tolerance.precision == "float32" else tolerance.rule.storage
    for key, error, pair in zip(keys, distances(got, expected, slack), zip(got, expected)):
        if not error <= (allowed := tolerance.rule.underflow):
            return describe(golden.graph, "anchor", INITIAL, key, pair, allowed, slack)
    return None


def _lockstep(result: Result, check: NodeCheck, free_run: Iterable[Frame]) -> Mismatch | None:
    golden = check.evidence.golden
    if not check.tolerance.strict:
        result.lockstep = "not asserted"
        return None
    drift = first_drift(golden, free_run, check)
    if drift is None:
        result.lockstep = "passed"
    elif is_stable(golden, drift.iteration):
        result.lockstep, result.tolerance_to_pass = "failed", _any_tolerance(drift)
        return drift
    else:
        result.lockstep = "not asserted"
        result.notes.append(
            f"A free run drifts from {drift.address} on. This model amplifies rounding that "
            "much, so only the node-by-node check is asserted."
        )
    return None


def _any_tolerance(drift: Mismatch) -> float:
    """Any tolerance turns the lockstep off; report the one that the drift amounts to."""
    return round_up(abs(drift.got - drift.expected) / max(abs(drift.expected), drift.allowed))


def _tally(result: Result, check: NodeCheck) -> None:
    graph, golden = check.graph, check.evidence.golden
    result.checked = int(check.checked.sum())
    if check.stopped_at is None:
        unchecked = np.ones((golden.iterations, len(check.keys)), bool)
        unchecked[: len(check.checked)] = ~check.checked
        unchecked[:, [check.columns[key] for key in graph.optional]] = False
        result.not_checked = _listed(check.keys, unchecked)
    else:
        result.notes.append("Nothing after the first value that is not finite was checked.")
    result.too_noisy = _listed(check.keys, check.noisy)

    judged: dict[str, bool] = {}
    seen, clear = check.checked.sum(axis=0), (check.checked & ~check.noisy).sum(axis=0)
    for key, supplied, decisive in zip(check.keys, seen.tolist(), clear.tolist()):
        slot = graph.slots[key]
        # A weight that stays put, as it should, says nothing of the layer's arithmetic.
        if supplied and (slot.kind != "weight" or key in graph.trained):
            judged[slot.layer] = judged.get(slot.layer, False) or decisive > 0
    require(
        check.mismatches or any(not isinstance(graph.node(name).spec, Input) for name in judged),
        f"{check.evidence.candidate.name}: holds nothing that a layer computes",
    )
    if check.evidence.candidate.format not in FORMAT_BOUNDS:  # there the format sets the bound
        result.inconclusive_layers = [name for name, decisive in judged.items() if not decisive]

    if check.mismatches:
        needed = (check.error / check.scale)[check.wrong].max()
        result.tolerance_to_pass = round_up(needed) if np.isfinite(needed) else None


def _listed(keys: list[str], marked: Array) -> list[str]:
    """Addresses, with a run of iterations written as FIRST-LAST."""
    listed = []
    for column in np.flatnonzero(marked.any(axis=0)):
        for is_marked, run in groupby(range(len(marked)), marked[:, column].__getitem__):
            first, *rest = run
            if is_marked:
                listed.append(f"{first}{f'-{rest[-1]}' if rest else ''}/{keys[column]}")
    return listed


def _findings(check: NodeCheck) -> list[Finding]:
    by_layer: dict[str, dict[str, Mismatch]] = {}
    for key, mismatch in check.mismatches.items():
        known = by_layer.setdefault(mismatch.layer, {})
        if all(mismatch.iteration == earlier.iteration for earlier in known.values()):
            known[key] = mismatch
    fine = check.checked & ~check.noisy & (check.error <= check.allowed)
    findings = []
    for layer, wrong in by_layer.items():
        key, first = next(iter(wrong.items()))
        held = dict.fromkeys(check.evidence.candidate.held(first.iteration))
        correct = compress(check.keys, fine[first.iteration])
        own = [k for k in correct if check.graph.slots[k].layer == layer]
        findings.append(
            Finding(
                layer=layer,
                mismatches=list(wrong.values()),
                still_correct=[k.removeprefix(f"{layer}/") for k in own],
                suspects=[node.name for node in check.evidence.scope([key], held).nodes],
            )
        )
    return findings


def _echoes(golden: Trace, candidate: Trace) -> bool:
    """Are all the candidate's values the golden's, to the last bit?"""
    values = 0
    for iteration in range(candidate.iterations):
        got, expected = candidate.frame(iteration), golden.frame(iteration)
        keys = [key for key in got if key in expected]
        if not all(np.array_equal(got[key], expected[key]) for key in keys):
            return False
        values += sum(int(np.count_nonzero(got[key])) for key in keys)
    return values >= ECHO_VALUES
