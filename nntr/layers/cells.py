"""The mathematics of the RNN, LSTM and GRU steps, each written once.

A is the hidden-state activation and S the gates'. `a` holds the gates' pre-activations and `y`
their values, both (time, gate, batch, units), so that every gate of a step is contiguous. The
products with x, and all weight gradients, are single matrix products outside the loop.
"""

from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from nntr.layers.activations import ONE, Activation
from nntr.layers.scan import Blend, Partials, Scan, Scratch, State
from nntr.trace.base import Array


class CellWeights(NamedTuple):
    W: Array  # (features, gates · units)
    R: Array  # (units, gates · units)
    bi: Array  # the bias beside x W
    bh: Array  # the bias beside h R


class CellOptions(NamedTuple):
    A: Activation
    S: Activation
    reset_after: bool


class Path(NamedTuple):
    """A local derivative: an activation's slope at (x, y) times a factor, or else y itself."""

    activation: Activation | None
    x: Array
    y: Array
    factor: Array | None


def _plain(factor: Array) -> Path:
    return Path(None, factor, factor, None)


class Cell(Scan):
    path_names: ClassVar[tuple[str, ...]]  # the keys of `paths`, gates first

    def __init__(
        self, x: Array, w: CellWeights, options: CellOptions, blends: list[Blend], scratch: Scratch
    ) -> None:
        steps, batch, features = x.shape
        super().__init__((steps, batch, len(w.R)), x.dtype, blends, scratch)
        self.w = w
        self.A, self.S, self.reset_after = options
        # A last column of ones makes the bias one more row of W, forward and backward.
        self.x = self.buffer("x", steps, batch, features + 1)
        self.x[..., :-1], self.x[..., -1] = x, 1
        # x W + b, until the backward pass reuses the memory for da.
        self.flat = self.buffer("flat", steps, batch, w.R.shape[1])
        self.drive = self.da = self.by_gate(self.flat)
        self.y = self.buffer("y", *self.drive.shape)
        self.a = (
            self.buffer("a", *self.y.shape) if self.A.needs_input or self.S.needs_input else self.y
        )
        self.product = self.buffer("product", *self.flat.shape[1:])
        self.product_by_gate = self.by_gate(self.product)

    def by_gate(self, flat: Array) -> Array:
        """View (..., batch, gates · units) as (..., gates, batch, units)."""
        return flat.reshape(*flat.shape[:-1], -1, self.units).swapaxes(-2, -3)

    def forward(self, initial: State | None) -> None:
        np.matmul(_rows(self.x), np.concatenate([self.w.W, self.bias()[None]]), _rows(self.flat))
        super().forward(initial)

    def bias(self) -> Array:
        return self.w.bi + self.w.bh

    def preactivate(self, t: int) -> Array:
        np.dot(self.old[0][t], self.w.R, self.product)
        self.product += self.flat[t]
        a = self.a[t]
        a[...] = self.product_by_gate
        return a

    def backward(self, dy: Array, d_final: State | None) -> State:
        self.RT = self.buffer("RT", *self.w.R.shape[::-1])
        self.RT[...] = self.w.R.T
        return super().backward(dy, d_final)

    def paths(self, span: slice) -> dict[str, Path]:
        raise NotImplementedError

    def partials(self, span: slice) -> Partials:
        partials = {}
        for name, (activation, x, y, factor) in self.paths(span).items():
            if activation:
                y = activation.slope(x, y, self.buffer(name, *y.shape))
                if factor is not None:
                    y *= factor
            partials[name] = y
        return partials

    def gradients(self) -> tuple[Array, CellWeights]:
        """After `backward`: dx, and the gradients summed over steps and batch."""
        da = _rows(self.flat)
        dx = (da @ self.w.W.T).reshape(self.steps, self.batch, -1)
        both = _rows(self.x).T @ da
        dR, dbh = self.recurrent_gradients(_rows(self.old[0]), da, both[-1])
        return dx, CellWeights(both[:-1], dR, both[-1], dbh)

    def recurrent_gradients(self, h: Array, da: Array, dbi: Array) -> tuple[Array, Array]:
        return h.T @ da, dbi


def _rows(sequence: Array) -> Array:
    return sequence.reshape(-1, sequence.shape[-1])


class RNN(Cell):
    """h' = A(x W + h R + b)"""

    path_names = ("hidden",)

    def step(self, t: int) -> None:
        self.A.apply(self.preactivate(t)[0], self.new[0][t])

    def paths(self, span: slice) -> dict[str, Path]:
        return {"hidden": Path(self.A, self.a[span, 0], self.new[0][span], None)}

    def step_back(self, t: int, d_new: State, *partials: Array) -> State:
        return [np.dot(np.multiply(d_new[0], partials[0], self.flat[t]), self.RT)]


class LSTM(Cell):
    """c' = f·c + i·g and h' = o·A(c'), with the gates in the order i, f, g, o."""

    state_count = 2
    path_names = ("input", "forget", "candidate", "output", "cell", "carry")

    def forward(self, initial: State | None) -> None:
        self.k = self.buffer("k", *self.new[1].shape)  # A(c')
        super().forward(initial)

    @cached_property
    def squash(self) -> Activation:
        return self.A

    def step(self, t: int) -> None:
        a, y = self.preactivate(t), self.y[t]
        i, f, g, o = y[0], y[1], y[2], y[3]
        self.S.apply(a[:2], y[:2])
        self.A.apply(a[2], g)
        self.S.apply(a[3], o)
        c = np.multiply(f, self.old[1][t], self.new[1][t])
        k = self.k[t]
        c += np.multiply(i, g, k)
        np.multiply(o, self.squash.apply(c, k), self.new[0][t])

    def paths(self, span: slice) -> dict[str, Path]:
        (ai, af, ag, ao), (i, f, g, o) = self.a[span].swapaxes(0, 1), self.y[span].swapaxes(0, 1)
        k = self.k[span]
        return {
            "input": Path(self.S, ai, i, g),
            "forget": Path(self.S, af, f, self.old[1][span]),
            "candidate": Path(self.A, ag, g, i),
            "output": Path(self.S, ao, o, k),
            "cell": Path(self.squash, self.new[1][span], k, o),
            "carry": _plain(f),
        }

    def step_back(self, t: int, d_new: State, *partials: Array) -> State:
        (dh, dc), (di, df, dg, do, through_cell, f) = d_new, partials
        through_cell *= dh
        dc = np.add(through_cell, dc, through_cell)
        da = self.gate_derivatives
        np.multiply(dc, di, da[0])
        np.multiply(dc, df, da[1])
        np.multiply(dc, dg, da[2])
        np.multiply(dh, do, da[3])
        self.da[t] = da
        return [np.dot(self.flat[t], self.RT, di), np.multiply(dc, f, df)]

    def backward(self, dy: Array, d_final: State | None) -> State:
        self.gate_derivatives = self.buffer("gate_derivatives", *self.y.shape[1:])
        return super().backward(dy, d_final)


class GRU(Cell):
    """h' = z·h + (1 - z)·g, with the gates in the order z, r, g.

    The candidate is g = A(x Wg + bi + r·(h Rg + bh)) with `reset_after`, and otherwise
    A(x Wg + bi + (r·h) Rg + bh). `q` keeps the bracket.
    """

    path_names = ("update", "reset", "candidate", "carry", "reset_path")

    def forward(self, initial: State | None) -> None:
        split = self.split = 2 * self.units
        self.q = self.buffer("q", *self.new[0].shape)
        self.bg = self.buffer("bg", self.batch, self.units)
        self.bg[...] = self.w.bh[split:]
        self.inner = self.buffer("inner", 2 + self.reset_after, self.batch, self.units)
        if not self.reset_after:
            self.Rzr, self.Rg = self.w.R[:, :split].copy(), self.w.R[:, split:].copy()
            self.product = self.buffer("product", self.batch, split)
            self.product_by_gate = self.by_gate(self.product)
        super().forward(initial)

    def bias(self) -> Array:
        bias = super().bias()
        if self.reset_after:
            bias[self.split :] = self.w.bi[self.split :]
        return bias

    def step(self, t: int) -> None:
        h, a, y, inner, q = self.old[0][t], self.a[t], self.y[t], self.inner, self.q[t]
        z, r, g, azr, ag = y[0], y[1], y[2], a[:2], a[2]
        np.dot(h, self.w.R if self.reset_after else self.Rzr, self.product)
        a[...], inner[...] = self.drive[t], self.product_by_gate
        azr += inner[:2]
        self.S.apply(azr, y[:2])
        if self.reset_after:
            ag += np.multiply(r, np.add(inner[2], self.bg, q), inner[0])
        else:
            ag += np.dot(np.multiply(r, h, q), self.Rg, inner[0])
        self.A.apply(ag, g)
        new = np.subtract(h, g, self.new[0][t])
        new *= z
        new += g

    def backward(self, dy: Array, d_final: State | None) -> State:
        # The derivative of the product with Rg: dag·r with `reset_after`, and otherwise dag.
        self.v = self.buffer("v", *self.q.shape)
        return super().backward(dy, d_final)

    def paths(self, span: slice) -> dict[str, Path]:
        (az, ar, ag), (z, r, g) = self.a[span].swapaxes(0, 1), self.y[span].swapaxes(0, 1)
        h, one = self.old[0][span], ONE[self.dtype]
        return {
            "update": Path(self.S, az, z, np.subtract(h, g, self.buffer("h-g", *h.shape))),
            "reset": Path(self.S, ar, r, self.q[span] if self.reset_after else h),
            "candidate": Path(self.A, ag, g, np.subtract(one, z, self.buffer("1-z", *h.shape))),
            "carry": _plain(z),
            "reset_path": _plain(r),
        }

    def step_back(self, t: int, d_new: State, *partials: Array) -> State:
        [dh], (dz, dr, dg, z, r), da, v = d_new, partials, self.da[t], self.v[t]
        dz *= dh
        dg *= dh
        if self.reset_after:
            dr *= dg
            d_old = self.through_candidate(np.multiply(dg, r, v))
        else:
            v[...] = dg
            d_old = self.through_candidate(dg)
            dr *= d_old
            d_old *= r
        da[0], da[1], da[2] = dz, dr, dg
        d_old += self.through_gates(self.flat[t, :, : self.split])
        return [np.add(d_old, np.multiply(dh, z, dz), dz)]

    def through_candidate(self, v: Array) -> Array:
        return np.dot(v, self.RT[self.split :], self.inner[0])

    def through_gates(self, dzr: Array) -> Array:
        return np.matmul(dzr, self.RT[: self.split], self.inner[1])

    def recurrent_gradients(self, h: Array, da: Array, dbi: Array) -> tuple[Array, Array]:
        left, v = h if self.reset_after else _rows(self.q), _rows(self.v)
        dR = np.concatenate([h.T @ da[:, : self.split], left.T @ v], axis=1)
        if not self.reset_after:
            return dR, dbi
        return dR, np.concatenate([dbi[: self.split], _rows(self.x)[:, -1] @ v])


CELLS: dict[str, type[Cell]] = {"rnn": RNN, "lstm": LSTM, "gru": GRU}
