"""Verification from Python. The command and the pytest plugin go through `examine` too."""

from collections.abc import Sequence
from typing import Any

from nntr.candidates import candidate_for
from nntr.candidates.base import Candidate
from nntr.errors import require
from nntr.layers import Layer
from nntr.options import VerifyOptions
from nntr.parity.allowance import Tolerance
from nntr.parity.results import Result
from nntr.parity.verdict import Verdict, judge
from nntr.trace.base import Trace
from nntr.trace.files import PathLike, TraceSource, load
from nntr.ui.report import report

__all__ = ["Layer", "Result", "assert_parity", "examine", "load", "verify"]

_NOT_GIVEN: Any = object()


def verify(golden: PathLike, candidate: TraceSource | None = _NOT_GIVEN, **options: Any) -> Result:
    """Judge a candidate against a golden or, with none given, the golden against NumPy.

    The candidate is a trace file, or a mapping from addresses to arrays. See `VerifyOptions` for
    the keywords. Bad input raises InputError.
    """
    ways: dict[str, Any] = {name: options[name] for name in ("run", "impl") if name in options}
    ways |= {} if candidate is _NOT_GIVEN else {"the candidate": candidate}
    require(
        not ways or any(way is not None for way in ways.values()),
        f"{golden}: {' and '.join(ways)} is None; did a function forget to return it? "
        "To judge the golden alone, leave the argument out",
    )
    chosen = VerifyOptions(**options)
    return examine(golden, candidate_for(ways.get("the candidate"), chosen), chosen).result


def assert_parity(
    golden: PathLike, candidate: TraceSource | None = _NOT_GIVEN, **options: Any
) -> Result:
    """Like `verify`, but raise AssertionError with the report unless the result is a pass."""
    __tracebackhide__ = True
    result = verify(golden, candidate, **options)
    if not result.passed:
        raise AssertionError(report(result))
    return result


def examine(path: PathLike, candidate: Candidate | None, options: VerifyOptions) -> Verdict:
    tolerance = Tolerance(options.precision.lower(), options.tolerance)
    golden = load(path, options.ini)
    if candidate is None:
        return _judged(golden, None, tolerance, options.required_phases)
    with candidate.submit(golden) as submission:
        verdict = _judged(golden, submission.trace, tolerance, options.required_phases)
    verdict.result.notes += submission.notes(verdict.result)
    return verdict


def _judged(
    golden: Trace, trace: Trace | None, tolerance: Tolerance, required: Sequence[str]
) -> Verdict:
    verdict = judge(golden, trace, tolerance, required)
    if verdict.measurements.mismatches:
        from nntr.faults.diagnosis.causes import diagnose

        diagnose(verdict)
    return verdict
