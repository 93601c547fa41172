"""Verification from Python. The command and the pytest plugin go through here too."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct
from numpy.typing import ArrayLike

from nntr.errors import require
from nntr.layers import Layer
from nntr.parity.judge import Verdict, judge
from nntr.parity.results import Result
from nntr.parity.tolerance import Tolerance
from nntr.report import report
from nntr.trace.base import Trace
from nntr.trace.files import PathLike, ini_beside, load, open_trace

__all__ = ["Layer", "Options", "Result", "assert_parity", "examine", "load", "verify"]

Candidate = PathLike | Mapping[str, ArrayLike]


class Options(Struct, frozen=True, kw_only=True):
    """The keywords of `verify`, which are the options of `nntr verify`."""

    ini: PathLike | None = None
    run: str | Sequence[str] | None = None
    impl: str | Mapping[str, type] | None = None
    holds: Sequence[str] = ()
    timeout: float = 60.0
    precision: str = "float32"
    tolerance: float = 0.0


def verify(golden: PathLike, candidate: Candidate | None = None, **options: Any) -> Result:
    """Judge a candidate against a golden or, with none, the golden against NumPy.

    The candidate is a trace file, or a mapping from addresses to arrays. See `Options` for the
    keywords. Bad input raises InputError.
    """
    return examine(golden, candidate, Options(**options)).result


def assert_parity(golden: PathLike, candidate: Candidate | None = None, **options: Any) -> Result:
    """Like `verify`, but raise AssertionError with the report unless the result is a pass."""
    __tracebackhide__ = True
    result = verify(golden, candidate, **options)
    if not result.passed:
        raise AssertionError(report(result))
    return result


def examine(path: PathLike, candidate: Candidate | None, options: Options) -> Verdict:
    ways = sum(way is not None for way in (candidate, options.run, options.impl))
    require(ways <= 1, "give only one of --candidate, --run and --impl")
    require(not options.holds or (ways and not options.impl), "--holds needs --candidate or --run")
    tolerance = Tolerance(options.precision, options.tolerance)
    golden = load(path, options.ini)
    if options.run is not None:
        from nntr.candidates.program import program_trace

        ini = options.ini or ini_beside(path)
        with program_trace(golden, ini, options.run, options.timeout, options.holds) as trace:
            return _diagnosed(golden, trace, tolerance)
    if options.impl is not None:
        from nntr.candidates.python import python_trace

        with python_trace(golden, options.impl) as (trace, note):
            verdict = _diagnosed(golden, trace, tolerance)
        verdict.result.notes.append(note)
        return verdict
    if candidate is None:
        return _diagnosed(golden, None, tolerance)
    return _diagnosed(golden, open_trace(candidate, golden.graph, options.holds), tolerance)


def _diagnosed(golden: Trace, candidate: Trace | None, tolerance: Tolerance) -> Verdict:
    verdict = judge(golden, candidate, tolerance)
    if verdict.check.mismatches:
        from nntr.faults.diagnosis import diagnose

        diagnose(verdict)
    return verdict
