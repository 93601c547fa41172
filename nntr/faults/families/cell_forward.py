"""Mistakes inside one step of a cell's forward pass."""

from functools import cached_property

import numpy as np

from nntr.faults.base import Fault, Fit, Misreading, Site, Variant, Variants, when
from nntr.layers.activations import ACTIVATIONS, Activation
from nntr.layers.cells import GRU, LSTM, Cell, Path
from nntr.layers.scan import State
from nntr.spec.recurrent import RecurrentSpec
from nntr.trace.base import Array


class GRUResetPlacement(Misreading, id="gru-reset-placement"):
    """The reset gate is applied on the other side of the product with weight_hh.

    Fix: With reset_after compute r·(h Rg + bias_hh), and without it (r·h) Rg.
    Needs: a GRU with two units and two steps.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        if isinstance(site.spec, RecurrentSpec) and site.spec.cell == "gru":
            after = not site.spec.reset_after
            yield Variant(f"it resets {'after' if after else 'before'}", reset_after=after)


class GRUFirstStepSkipsBias(Fault, GRU, id="gru-first-step-skips-bias"):
    """The first step skips the recurrent product, and the candidate's recurrent bias with it.

    Fix: Add r·bias_hh at the first step too, although h is zero.
    Needs: a GRU that resets after, with non-zero biases.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        return when("bias_hh" in site.parameters and site.spec.reset_after)

    def step(self, t: int) -> None:
        self.bg = self.w.bh[self.split :] * (t > 0)
        super().step(t)

    def recurrent_gradients(self, h: Array, da: Array, dbi: Array) -> tuple[Array, Array]:
        dR, dbh = super().recurrent_gradients(h, da, dbi)
        return dR, dbh - np.pad(self.v[0].sum(axis=0), (self.split, 0))


class GRUUpdateGateFlipped(Fault, GRU, id="gru-update-gate-flipped"):
    """The update gate weighs the candidate, as in some papers, instead of the old state.

    Fix: Compute h' = z·h + (1 - z)·g.
    Needs: any GRU.
    """

    def step(self, t: int) -> None:
        super().step(t)
        z, _, g = self.y[t]
        self.new[0][t] = (1 - z) * self.old[0][t] + z * g

    def paths(self, span: slice) -> dict[str, Path]:
        paths, z, g = super().paths(span), self.y[span, 0], self.y[span, 2]
        return paths | {
            "update": paths["update"]._replace(factor=g - self.old[0][span]),
            "candidate": paths["candidate"]._replace(factor=z),
            "carry": paths["carry"]._replace(y=1 - z),
        }


class Offset(Fault, Cell):
    offset_gate: int
    offset: float

    def bias(self) -> Array:
        bias = super().bias()
        bias.reshape(-1, self.units)[self.offset_gate] += self.offset
        return bias


class LSTMForgetBiasOffset(Offset, id="lstm-forget-bias-offset"):
    """A forget bias of 1 is added in the step, or a needed one is left out.

    Fix: Keras's unit_forget_bias only initializes the stored bias; add nothing to it.
    Needs: an LSTM with two steps.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        if len(site.spec.gates()) == 4:
            yield from (Variant(f"{n:+d}", offset_gate=1, offset=n) for n in (1, -1))


class GateOffset(Offset, id="gate-offset"):
    """A constant is added to one gate's pre-activation.

    Fix: Remove the constant.
    Needs: any cell.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        for n, gate in enumerate(site.spec.gates()):
            yield Variant(f"{{}} on the {gate} gate", Fit("offset", 0.0, 0.25), offset_gate=n)


class GateIgnored(Offset, id="gate-ignored"):
    """One gate is never applied, as if it were always 1.

    Fix: Multiply by the gate.
    Needs: a GRU or LSTM with two steps.
    """

    offset = 1e4  # saturates any sigmoid

    @classmethod
    def variants(cls, site: Site) -> Variants:
        for n, gate in enumerate(site.spec.gates()):
            if gate in ("input", "forget", "output", "reset"):
                yield Variant(f"the {gate} gate", offset_gate=n)


class LSTMOutputTanhMissing(Fault, LSTM, id="lstm-output-tanh-missing"):
    """The output is o·c, without the activation of the cell state.

    Fix: Compute h = o·tanh(c).
    Needs: any LSTM.
    """

    @cached_property
    def squash(self) -> Activation:
        return ACTIVATIONS["none"]


class LSTMOneActivationWrong(Fault, LSTM, id="lstm-one-activation-wrong"):
    """The candidate and the cell state do not get the same activation.

    Fix: Apply hidden_state_activation to both.
    Needs: any LSTM.
    """

    for_candidate = for_cell = ""

    @classmethod
    def variants(cls, site: Site) -> Variants:
        for name in ("sigmoid", "tanh", "none", "relu"):
            if name != site.spec.hidden_state_activation:
                yield Variant(f"{name} for the candidate", for_candidate=name)
                if name != "none":
                    yield Variant(f"{name} for the cell state", for_cell=name)

    def forward(self, initial: State | None) -> None:
        self.squash = ACTIVATIONS.get(self.for_cell, self.A)
        self.A = ACTIVATIONS.get(self.for_candidate, self.A)
        super().forward(initial)


class LSTMOutputUsesOldCell(Fault, LSTM, id="lstm-output-uses-old-cell"):
    """The output is computed from the cell state of the step before.

    Fix: Update c first, and compute h from the new c.
    Needs: any LSTM.
    """

    def step(self, t: int) -> None:
        super().step(t)
        self.new[0][t] = self.y[t, 3] * self.squash(self.old[1][t])


class StateNotCarried(Fault, Cell, id="state-not-carried"):
    """Every step starts from a zero state.

    Fix: Feed each step's state to the next.
    Needs: two steps.
    """

    lost_states: tuple[int, ...]

    @classmethod
    def variants(cls, site: Site) -> Variants:
        if site.steps > 1:
            states = site.spec.states()
            yield Variant(lost_states=range(len(states)))
            if len(states) > 1:
                yield from (Variant(f"{s} alone", lost_states=[n]) for n, s in enumerate(states))

    def forward(self, initial: State | None) -> None:
        for state in self.lost_states:
            self.old[state] = np.zeros_like(self.old[state])
        super().forward(initial)

    def step_back(self, t: int, d_new: State, *partials: Array) -> State:
        d_old = super().step_back(t, d_new, *partials)
        return [d * (n not in self.lost_states or t == 0) for n, d in enumerate(d_old)]
