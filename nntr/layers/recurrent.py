"""Sequence layers, cell layers and GRUBlockCell: three layouts over the same cells."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from nntr.layers.activations import sigmoid, tanh
from nntr.layers.base import Derivatives, Forward, Layer, Weights
from nntr.layers.cells import CELLS
from nntr.layers.cells.base import Cell, CellDerivatives, CellSettings, CellWeights
from nntr.layers.scan import Blend, Scratch, State
from nntr.spec.recurrent import (
    GRUBlockCellSpec,
    RecurrentSpec,
    SequenceSpec,
    SingleStepSpec,
    ZoneoutLSTMCellSpec,
)
from nntr.trace.base import Array

MakeCell = Callable[[Array, CellWeights, CellSettings, list[Blend], Scratch], Cell[Any]]
CellSpec = TypeVar("CellSpec", bound=RecurrentSpec | GRUBlockCellSpec)
Spec = TypeVar("Spec", bound=RecurrentSpec)


class Sweep(NamedTuple):
    """One direction's pass, time first and in processing order."""

    h: Array
    final: State
    back: Callable[[Array, State | None], CellDerivatives]  # takes dh and d_final


class CellLayout(Layer[CellSpec]):
    """A layer that arranges its tensors for a cell."""

    def __init__(self, spec: CellSpec) -> None:
        super().__init__(spec)
        self.make_cell: MakeCell = CELLS[spec.cell]


class Recurrent(CellLayout[Spec]):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.scratch: dict[str, Scratch] = defaultdict(Scratch)
        self.names = list(spec.cell_weights(1))

    def cell_weights(self, weights: Weights, way: str) -> CellWeights:
        held = [weights[way + name] for name in self.names]
        absent = [np.zeros(held[0].shape[1], held[0].dtype)] * (4 - len(held))
        return CellWeights(*held, *absent)

    def sweep(
        self, way: str, x: Array, w: CellWeights, initial: State | None, blends: list[Blend]
    ) -> Sweep:
        A = self.activations["hidden_state_activation"]
        S = self.activations.get("recurrent_activation", sigmoid)
        settings = CellSettings(A, S, squash=A, reset_after=self.spec.reset_after)
        cell = self.make_cell(x, w, settings, blends, self.scratch[way])
        cell.forward(initial)
        return Sweep(cell.states[0], [state[-1].copy() for state in cell.states], cell.derivatives)

    def blends(self, real: Array | None, dropout: Array | None) -> list[Blend]:
        """Padded steps hold every state. Dropout scales h alone."""
        if real is None:
            if dropout is None:
                return []
            real = np.ones_like(dropout)
        blends = [Blend(real, 1 - real)] * len(self.spec.states())
        if dropout is not None:
            blends[0] = Blend(real * dropout / (1 - self.spec.dropout_rate), 1 - real)
        return blends


def _flat(states: list[Array]) -> State:
    return [state[:, 0, 0] for state in states]


def _boxed(states: State) -> list[Array]:
    return [state[:, None, None] for state in states]


class Sequence(Recurrent[SequenceSpec]):
    """rnn, gru and lstm."""

    def forward(self, inputs: list[Array], weights: Weights, mask: Array | None) -> Forward:
        spec, count = self.spec, len(self.spec.states())
        initial = _flat(inputs[1:]) or [weights[name] for name in spec.running()]
        ways = spec.directions()
        passes = [
            self.direction(way, inputs[0], weights, initial[n * count :][:count], mask)
            for n, way in enumerate(ways)
        ]
        ys = [outputs[0] for outputs, _ in passes]
        final = [state for outputs, _ in passes for state in outputs[1:]]
        merged = self.merge(*ys) if spec.bidirectional else ys

        def back(dys: list[Array]) -> Derivatives:
            d_merged, d_final = dys[: len(merged)], _flat(dys[len(merged) :])
            d_ys = self.unmerge(d_merged, *ys) if spec.bidirectional else d_merged
            results = [
                way_back([dy, *d_final[n * count :][:count]])
                for n, ((_, way_back), dy) in enumerate(zip(passes, d_ys))
            ]
            dx = self.join_derivatives([dxs[0] for dxs, _ in results])
            d_initial = [d for dxs, _ in results for d in dxs[1:]] if len(inputs) > 1 else []
            gradients = {name: g for _, named in results for name, g in named.items()}
            return [dx, *_boxed(d_initial)], gradients

        return merged + _boxed(final) * spec.return_state + final * spec.stateful, back

    def direction(
        self, way: str, x: Array, weights: Weights, initial: State, mask: Array | None
    ) -> Forward:
        """Outputs: this direction's y, then its final states."""
        spec = self.spec
        order = slice(None, None, -1 if way or spec.go_backwards else 1)
        real = None if mask is None else mask.T[order, :, None].astype(x.dtype)
        dropout = weights[way + "dropout_mask"][order] if spec.stored_mask else None
        steps = x[:, 0].swapaxes(0, 1)[order]
        w = self.cell_weights(weights, way)
        h, final, sweep_back = self.sweep(
            way, steps, w, initial or None, self.blends(real, dropout)
        )
        # A padded step repeats the last real output, which is zero before the first real step.
        shown = real if real is None or spec.zero_output_for_mask else np.maximum.accumulate(real)
        rows = self.output_rows(way)
        y = (h if shown is None else h * shown)[rows].swapaxes(0, 1)[:, None].copy()

        def back(dys: list[Array]) -> Derivatives:
            dy = dys[0][:, 0].swapaxes(0, 1)
            if spec.return_sequences:
                dh = dy[rows]
            else:
                dh = np.zeros_like(h)
                dh[rows] = dy
            dx, d_initial, gradients = sweep_back(dh if shown is None else dh * shown, dys[1:])
            named = {way + name: gradient for name, gradient in zip(self.names, gradients)}
            return [dx[order].swapaxes(0, 1)[:, None], *d_initial], named

        return [y, *final], back

    def output_rows(self, way: str) -> slice:
        """Which steps, counted in processing order, make the rows of the output."""
        if self.spec.return_sequences:
            return slice(None, None, -1 if way else 1)
        # nntrainer takes the last row of the sequence output, where the reverse pass begins.
        return slice(1) if way and self.spec.last_output == "last_row" else slice(-1, None)

    def merge(self, ahead: Array, reverse: Array) -> list[Array]:
        match self.spec.merge_mode:
            case "concat":
                return [np.concatenate([ahead, reverse], axis=3)]
            case "sum":
                return [ahead + reverse]
            case "ave":
                return [(ahead + reverse) / 2]
            case "mul":
                return [ahead * reverse]
        return [ahead, reverse]

    def unmerge(self, dys: list[Array], ahead: Array, reverse: Array) -> list[Array]:
        match self.spec.merge_mode:
            case "concat":
                return np.split(dys[0], 2, axis=3)
            case "sum":
                return dys * 2
            case "ave":
                return [dys[0] / 2] * 2
            case "mul":
                return [dys[0] * reverse, dys[0] * ahead]
        return dys

    def join_derivatives(self, dxs: list[Array]) -> Array:
        return sum(dxs[1:], dxs[0])


class SingleStep(Recurrent[SingleStepSpec]):
    """rnncell, grucell, lstmcell and zoneout_lstmcell: a sequence of one step."""

    def forward(self, inputs: list[Array], weights: Weights, mask: Array | None) -> Forward:
        x, *initial = _flat(inputs)
        w, blends = self.cell_weights(weights, ""), self.step_blends(weights, x)
        h, final, sweep_back = self.sweep("", x[None], w, initial or None, blends)

        def back(dys: list[Array]) -> Derivatives:
            dx, d_initial, gradients = sweep_back(np.zeros_like(h), _flat(dys))
            return _boxed([dx[0], *d_initial])[: len(inputs)], dict(zip(self.names, gradients))

        return _boxed(final), back

    def step_blends(self, weights: Weights, x: Array) -> list[Blend]:
        spec = self.spec
        masks = [weights[name][spec.timestep or 0][None] for name in spec.masks()]
        if not isinstance(spec, ZoneoutLSTMCellSpec):
            return self.blends(None, masks[0] if masks else None)
        rates = (spec.hidden_state_zoneout_rate, spec.cell_state_zoneout_rate)
        masks = masks or [np.full((1, len(x), 1), 1 - rate, x.dtype) for rate in rates]
        return [Blend(keep, 1 - keep) for keep in masks]


class GRUBlockCell(CellLayout[GRUBlockCellSpec]):
    """The GRU that resets first, with W stacked above R and the reset gate ahead of the update."""

    def forward(self, inputs: list[Array], weights: Weights, mask: Array | None) -> Forward:
        x, h = _flat(inputs)
        width, units = x.shape[1], self.spec.unit

        def swap_gates(columns: Array) -> Array:
            return np.roll(columns[..., : 2 * units], units, axis=-1)

        matrix = np.hstack([swap_gates(weights["w_ru"]), weights["w_c"]])
        bias = np.hstack([swap_gates(weights["b_ru"]), weights["b_c"]])
        w = CellWeights(matrix[:width], matrix[width:], bias, np.zeros_like(bias))
        settings = CellSettings(A=tanh, S=sigmoid, squash=tanh, reset_after=False)
        cell = self.make_cell(x[None], w, settings, [], Scratch())
        cell.forward([h])
        u, r, c = cell.gates[0]

        def back(dys: list[Array]) -> Derivatives:
            dx, [dh], d = cell.derivatives(_flat(dys)[3][None], None)
            da, d_matrix = cell.da.flat[0], np.vstack([d.W, d.R])
            gradients = {
                "w_ru": swap_gates(d_matrix),
                "w_c": d_matrix[:, 2 * units :],
                "b_ru": swap_gates(d.bi),
                "b_c": d.bi[2 * units :],
            }
            return _boxed([dx[0], dh, da[:, 2 * units :], swap_gates(da)]), gradients

        return _boxed([r, u, c, cell.states[0][0]]), back
