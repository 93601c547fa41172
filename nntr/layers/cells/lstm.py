"""c' = f·c + i·g and h' = o·A(c'), with the gates in the order i, f, g, o."""

from typing import NamedTuple

import numpy as np

from nntr.layers.cells.base import Cell, Path
from nntr.layers.scan import State
from nntr.trace.base import Array


class LSTMLocal(NamedTuple):
    input: Array  # ∂c'/∂ai
    forget: Array  # ∂c'/∂af
    candidate: Array  # ∂c'/∂ag
    output: Array  # ∂h'/∂ao
    cell: Array  # ∂h'/∂c'
    carry: Array  # ∂c'/∂c


class LSTM(Cell[LSTMLocal]):
    state_count = 2
    local_type = LSTMLocal

    def forward(self, initial: State | None) -> None:
        self._squashed = self._buffer("squashed", *self.new[1].shape)  # A(c')
        self._term = self._buffer("term", self.batch, self.units)  # on its way into a sum
        super().forward(initial)

    def step(self, t: int) -> None:
        a, gates = self._preactivate(t), self.gates[t]
        i, f, g, o = gates[0], gates[1], gates[2], gates[3]
        self.S.apply(a[:2], out=gates[:2])  # i and f
        self.A.apply(a[2], out=g)
        self.S.apply(a[3], out=o)
        c = np.multiply(f, self.old[1][t], out=self.new[1][t])
        c += np.multiply(i, g, out=self._term)
        squashed = self.squash.apply(c, out=self._squashed[t])
        np.multiply(o, squashed, out=self.new[0][t])

    def backward(self, dy: Array, d_final: State | None) -> State:
        self._dc = self._buffer("dc", self.batch, self.units)
        return super().backward(dy, d_final)

    def paths(self, span: slice) -> dict[str, Path]:
        ai, af, ag, ao = self.preactivations[span].swapaxes(0, 1)
        i, f, g, o = self.gates[span].swapaxes(0, 1)
        old_c, c, squashed = self.old[1][span], self.new[1][span], self._squashed[span]
        return {
            "input": Path(g, slope=(self.S, ai, i)),
            "forget": Path(old_c, slope=(self.S, af, f)),
            "candidate": Path(i, slope=(self.A, ag, g)),
            "output": Path(squashed, slope=(self.S, ao, o)),
            "cell": Path(o, slope=(self.squash, c, squashed)),
            "carry": Path(f),
        }

    def step_back(self, t: int, d_new: State, local: LSTMLocal) -> State:
        (dh, dc_carried), da = d_new, self._step_da
        dc = np.multiply(dh, local.cell, out=self._term)
        dc += dc_carried
        np.multiply(dc, local.input, out=da[0])
        np.multiply(dc, local.forget, out=da[1])
        np.multiply(dc, local.candidate, out=da[2])
        np.multiply(dh, local.output, out=da[3])
        self.da.by_gate[t] = da
        old_dh = np.dot(self.da.flat[t], self._RT, out=self._dh)
        old_dc = np.multiply(dc, local.carry, out=self._dc)
        return [old_dh, old_dc]
