"""Faults in what an rnn, gru or lstm layer does around its cell."""

from collections.abc import Callable
from functools import partial

from nntr.faults.base import Fault
from nntr.faults.site import Site
from nntr.layers.cells.base import CellWeights
from nntr.layers.recurrent import Sequence, Sweep
from nntr.layers.scan import Blend, State
from nntr.spec.recurrent import SequenceSpec
from nntr.trace.base import Array

RunSweep = Callable[[str, Array, CellWeights, State | None, list[Blend]], Sweep]


class SequenceFault(Fault):
    @classmethod
    def fits(cls, site: Site) -> bool:
        return site.sequence is not None

    def sweep(
        self,
        correct: RunSweep,
        way: str,
        x: Array,
        w: CellWeights,
        initial: State | None,
        blends: list[Blend],
    ) -> Sweep:
        """One direction's pass. Sweeps with different `way` names have their own buffers."""
        return correct(way, x, w, initial, blends)

    def output_rows(self, rows: slice) -> slice:
        return rows

    def join_derivatives(self, dxs: list[Array], joined: Array) -> Array:
        return joined


class FaultySequence(Sequence):
    def __init__(self, spec: SequenceSpec, faults: list[SequenceFault]) -> None:
        super().__init__(spec)
        self.faults = faults

    def sweep(
        self, way: str, x: Array, w: CellWeights, initial: State | None, blends: list[Blend]
    ) -> Sweep:
        run: RunSweep = super().sweep
        for fault in self.faults:
            run = partial(fault.sweep, run)
        return run(way, x, w, initial, blends)

    def output_rows(self, way: str) -> slice:
        rows = super().output_rows(way)
        for fault in self.faults:
            rows = fault.output_rows(rows)
        return rows

    def join_derivatives(self, dxs: list[Array]) -> Array:
        joined = super().join_derivatives(dxs)
        for fault in self.faults:
            joined = fault.join_derivatives(dxs, joined)
        return joined
