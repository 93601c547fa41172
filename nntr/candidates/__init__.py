"""The ways to hand in a port: ready tensors, a program, or Python layers."""

from nntr.candidates.base import Candidate
from nntr.candidates.files import ReadyTensors
from nntr.errors import require
from nntr.options import ONLY_ONE_CANDIDATE, VerifyOptions
from nntr.trace.files import TraceSource


def candidate_for(source: TraceSource | None, options: VerifyOptions) -> Candidate | None:
    """None if no port is given. A module is imported only when its way is chosen."""
    holds = options.held_patterns
    if source is not None:
        require(options.run is None and options.impl is None, ONLY_ONE_CANDIDATE)
        return ReadyTensors(source, holds)
    if options.run is not None:
        from nntr.candidates.program import Program

        return Program(options.run, options.timeout, holds)
    require(not holds, "--holds needs --candidate or --run")
    if options.impl is not None:
        from nntr.candidates.python import PythonLayers

        return PythonLayers(options.impl)
    return None
