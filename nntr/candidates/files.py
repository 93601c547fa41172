"""`--candidate`: tensors that the port has computed already, in a file or a mapping."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from nntr.candidates.base import Submission
from nntr.trace.base import Trace
from nntr.trace.files import TraceSource, open_trace


class ReadyTensors(NamedTuple):
    source: TraceSource
    holds: Sequence[str]

    @contextmanager
    def submit(self, golden: Trace) -> Iterator[Submission]:
        yield Submission(open_trace(self.source, golden.graph, self.holds))
