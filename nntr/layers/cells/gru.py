"""h' = z·h + (1 - z)·g, with the gates in the order z, r, g.

With `reset_after`, g = A(x Wg + bi + r·(h Rg + bh)). Without, g = A(x Wg + bi + (r·h) Rg + bh).
"""

from typing import NamedTuple

import numpy as np

from nntr.layers.activations import ONE
from nntr.layers.cells.base import Cell, Path, rows
from nntr.layers.scan import State
from nntr.trace.base import Array


class GRULocal(NamedTuple):
    """The reset gate's product is r·(h Rg + bh) with `reset_after`, and otherwise r·h."""

    update: Array  # ∂h'/∂az
    reset: Array  # the product's derivative by ar
    candidate: Array  # ∂h'/∂ag
    carry: Array  # ∂h'/∂h, directly
    reset_path: Array  # the product's derivative by its other factor


class GRU(Cell[GRULocal]):
    local_type = GRULocal

    def forward(self, initial: State | None) -> None:
        split = self._split = 2 * self.units  # where the candidate's columns start
        self._term = self._buffer("term", self.batch, self.units)  # on its way into a sum
        if self.reset_after:
            self._R = self.w.R
            self._bracket = self._buffer("bracket", *self.new[0].shape)  # h Rg + bh
            self._bg = self._buffer("bg", self.batch, self.units)
            self._bg[...] = self.w.bh[split:]
        else:  # the product with Rg must wait for r
            self._R, self._Rg = self.w.R[:, :split].copy(), self.w.R[:, split:].copy()
            self._product = self._gated("product", self.batch, split)
            self._reset_h = self._buffer("reset_h", self.batch, self.units)
        self._hR = self._buffer("hR", *self._product.by_gate.shape)
        super().forward(initial)

    def bias(self) -> Array:
        bias = super().bias()
        if self.reset_after:
            bias[self._split :] = self.w.bi[self._split :]
        return bias

    def candidate_bias(self, t: int) -> Array:
        """The bh in r·(h Rg + bh)."""
        return self._bg

    def step(self, t: int) -> None:
        h, a, gates, hR = self.old[0][t], self.preactivations[t], self.gates[t], self._hR
        azr, ag = a[:2], a[2]
        z, r, g = gates[0], gates[1], gates[2]
        np.dot(h, self._R, out=self._product.flat)
        # Copying each gate into one piece is quicker than computing across the columns.
        a[...], hR[...] = self._drive.by_gate[t], self._product.by_gate
        azr += hR[:2]
        self.S.apply(azr, out=gates[:2])  # z and r
        if self.reset_after:
            bracket = np.add(hR[2], self.candidate_bias(t), out=self._bracket[t])
            ag += np.multiply(r, bracket, out=self._term)
        else:
            reset_h = np.multiply(r, h, out=self._reset_h)
            ag += np.dot(reset_h, self._Rg, out=self._term)
        self.A.apply(ag, out=g)
        # h' = z·(h - g) + g
        new_h = np.subtract(h, g, out=self.new[0][t])
        new_h *= z
        new_h += g

    def backward(self, dy: Array, d_final: State | None) -> State:
        if self.reset_after:
            self._d_bracket = self._buffer("d_bracket", *self._bracket.shape)
        return super().backward(dy, d_final)

    def paths(self, span: slice) -> dict[str, Path]:
        az, ar, ag = self.preactivations[span].swapaxes(0, 1)
        z, r, g = self.gates[span].swapaxes(0, 1)
        h = self.old[0][span]
        h_less_g = np.subtract(h, g, out=self._buffer("h_less_g", *h.shape))
        one_less_z = np.subtract(ONE[self.dtype], z, out=self._buffer("one_less_z", *h.shape))
        return {
            "update": Path(h_less_g, slope=(self.S, az, z)),
            "reset": Path(self._bracket[span] if self.reset_after else h, slope=(self.S, ar, r)),
            "candidate": Path(one_less_z, slope=(self.A, ag, g)),
            "carry": Path(z),
            "reset_path": Path(r),
        }

    def step_back(self, t: int, d_new: State, local: GRULocal) -> State:
        [dh], da = d_new, self._step_da
        np.multiply(dh, local.update, out=da[0])
        dag = np.multiply(dh, local.candidate, out=da[2])
        if self.reset_after:
            np.multiply(dag, local.reset, out=da[1])
            d_bracket = np.multiply(dag, local.reset_path, out=self._d_bracket[t])
            old_dh = self.through_candidate(d_bracket)
        else:
            d_reset_h = self.through_candidate(dag)
            np.multiply(d_reset_h, local.reset, out=da[1])
            old_dh = np.multiply(d_reset_h, local.reset_path, out=self._dh)
        self.da.by_gate[t] = da
        old_dh += self.through_gates(self.da.flat[t, :, : self._split])
        old_dh += np.multiply(dh, local.carry, out=self._term)
        return [old_dh]

    def through_candidate(self, derivative: Array) -> Array:
        """derivative Rgᵀ"""
        return np.dot(derivative, self._RT[self._split :], out=self._dh)

    def through_gates(self, dazr: Array) -> Array:
        """daz Rzᵀ + dar Rrᵀ"""
        return np.matmul(dazr, self._RT[: self._split], out=self._term)

    def _recurrent_gradients(self, span: slice, h: Array, dbi: Array) -> tuple[Array, Array]:
        da, split = rows(self.da.flat[span]), self._split
        dRzr = rows(h).T @ da[:, :split]
        if not self.reset_after:
            dRg = rows(self.gates[span, 1] * h).T @ da[:, split:]
            return np.concatenate([dRzr, dRg], axis=1), dbi
        d_bracket, ones = rows(self._d_bracket[span]), rows(self._x[span])[:, -1]
        dRg, dbg = rows(h).T @ d_bracket, ones @ d_bracket
        return np.concatenate([dRzr, dRg], axis=1), np.concatenate([dbi[:split], dbg])
