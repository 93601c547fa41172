"""Suggest a tolerance, but only for an error that looks like rounding. Any other is a bug."""

import math

from nntr.faults.base import CATALOGUE
from nntr.parity.results import Result
from nntr.parity.verdict import Verdict

MOST_UNEXPLAINED = 0.005  # of a tensor's largest value; about what float16 loses over a model
MOST_APPROXIMATED = 0.1  # the same, where an approximation is known to be the cause
LEAST_SPREAD = 0.25  # of a tensor's values: rounding touches nearly all of them
NEAR = 4  # times the allowance: an error this small may poke through in just a few places


def tolerance_to_pass(verdict: Verdict) -> float | None:
    result = verdict.result
    wrong = [m for row in verdict.measurements.iterations for m in row.values() if m.wrong]
    if not all(m.scale > 0 and m.error > m.allowed for m in wrong):
        return None
    needed = max(m.error / m.scale for m in wrong)
    if result.causes:
        explained = not any(finding.unexplained for finding in result.findings)
        meant = explained and all(CATALOGUE[cause].may_be_meant for cause in result.causes)
        return _round_up(needed) if meant and needed <= MOST_APPROXIMATED else None
    return _round_up(needed) if needed <= MOST_UNEXPLAINED and _is_everywhere(result) else None


def _is_everywhere(result: Result) -> bool:
    """Coarse arithmetic shows in the first phase that is given, and all over its first tensor."""
    first = result.first
    assert first
    spread = first.wrong >= LEAST_SPREAD * first.size
    barely = abs(first.got - first.expected) <= NEAR * first.allowed
    return barely or (spread and first.phase == result.phases[0])


def _round_up(tolerance: float) -> float:
    """To two significant digits, so that the printed figure passes too."""
    digit = 10.0 ** (math.floor(math.log10(tolerance)) - 1)
    return float(f"{(math.floor(tolerance / digit) + 1) * digit:.1e}")
