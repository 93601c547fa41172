"""Mistakes in how derivatives travel back through time."""

import numpy as np

from nntr.faults.base import Fault, Fit, Site, Tampering, Variant, Variants, added, when
from nntr.layers import recurrent
from nntr.layers.base import Derivatives, Forward, Weights
from nntr.layers.cells import Cell, CellWeights
from nntr.layers.scan import Blend, State
from nntr.spec.recurrent import SRUSpec, RecurrentSpec
from nntr.trace.base import Array

LONGEST_WINDOW = 64  # truncations tried one by one; past it, only round numbers


class CarryScaled(Fault, Cell):
    carried: tuple[int, ...]
    carry_factor = 0.0

    def retreat(self, t: int, dy: Array, carry: State, partials: list[Array]) -> State:
        if t < self.steps - 1:
            carry = [d * self.carry_factor if n in self.carried else d for n, d in enumerate(carry)]
        return super().retreat(t, dy, carry, partials)


class HiddenCarryDropped(CarryScaled, id="bptt-dh-dropped", stage="backward"):
    """The hidden-state gradient is not carried back to the previous step.

    Fix: Add the dh from step t+1 to the output's derivative at step t.
    Needs: two steps.
    """

    carried = (0,)

    @classmethod
    def variants(cls, site: Site) -> Variants:
        if site.steps > 1:
            yield Variant()
            if site.spec.cell == "lstm":
                yield Variant("nor is the cell state's", carried=(0, 1))


class CellCarryDropped(CarryScaled, id="lstm-dc-carry-dropped", stage="backward"):
    """The cell-state gradient is not carried back to the previous step.

    Fix: Add f[t+1]·dc[t+1] to dc[t].
    Needs: an LSTM with two steps.
    """

    carried = (1,)

    @classmethod
    def variants(cls, site: Site) -> Variants:
        return when(site.steps > 1 and site.spec.cell == "lstm")


class CarryFactor(CarryScaled, id="bptt-carry-scaled", stage="backward"):
    """The gradient that is carried to the previous step is multiplied by a constant.

    Fix: Carry it unchanged.
    Needs: two steps.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        if site.steps > 1:
            fit = Fit("carry_factor", 1.0, 0.75)
            yield Variant("dh, by {}", fit, carried=(0,))
            if site.spec.cell == "lstm":
                yield Variant("dh and dc, by {}", fit, carried=(0, 1))


def _windows(site: Site) -> list[int]:
    """Lengths from 2 up; at 1, the truncation is a dropped carry."""
    return [n for n in range(2, site.steps) if n <= LONGEST_WINDOW or n % 10 == 0 or n % 16 == 0]


class Truncated(Fault, Cell, id="bptt-truncated", stage="backward"):
    """The backward pass does not run through all the steps.

    Fix: Backpropagate from the last step down to and including step 0.
    Needs: three steps.
    """

    broad = True
    first_step = 0
    cuts: range = range(0)

    @classmethod
    def variants(cls, site: Site) -> Variants:
        steps = site.steps
        for n in dict.fromkeys([steps - 1, *_windows(site), 1] if steps > 1 else []):
            yield Variant(f"it stops after the last {n} of {steps} steps", first_step=steps - n)
        for n in _windows(site):
            yield Variant(f"it is cut every {n} steps", cuts=range(n, steps, n))
            if steps % n:
                yield Variant(
                    f"it is cut every {n} steps from the end", cuts=range(steps % n, steps, n)
                )

    def retreat(self, t: int, dy: Array, carry: State, partials: list[Array]) -> State:
        if t + 1 in self.cuts or t < self.first_step:
            carry = [0 * d for d in carry]
        return super().retreat(t, dy * (t >= self.first_step), carry, partials)


class Windowed(Fault, recurrent.Sequence, id="bptt-windowed", stage="backward"):
    """Each output's derivative travels back only a fixed number of steps.

    Fix: Backpropagate every output down to step 0.
    Needs: a sequence output of three steps.
    """

    broad = True
    window: int

    @classmethod
    def variants(cls, site: Site) -> Variants:
        # A replay takes one backward pass per step, so only short windows are tried.
        if site.spec.return_sequences and site.steps <= 32:
            yield from (Variant(f"{n} steps", window=n) for n in _windows(site)[:7])

    def sweep(
        self, way: str, x: Array, w: CellWeights, initial: State | None, blends: list[Blend]
    ) -> recurrent.Sweep:
        correct, self.cell = self.cell, type("Cell", (Truncated, self.cell), {})
        cell, sweep = self.cell, super().sweep(way, x, w, initial, blends)
        self.cell = correct

        def back(dh: Array, d_final: State | None) -> tuple[Array, State, CellWeights]:
            parts = []
            for t in range(len(dh)):
                cell.first_step = t + 1 - self.window  # type: ignore[attr-defined]
                alone = dh * (np.arange(len(dh)) == t)[:, None, None]
                parts.append(sweep.back(alone, d_final if t == len(dh) - 1 else None))
            dxs, d_initials, gradients = zip(*parts)
            return sum(dxs[1:], dxs[0]), added(d_initials), CellWeights(*added(gradients))

        return sweep._replace(back=back)


class UpstreamLastOnly(Fault, Cell, id="upstream-grad-last-step-only", stage="backward"):
    """The output's derivative enters at the last step only.

    Fix: With return_sequences, add dy[t] to the carried dh at every step.
    Needs: a sequence output of two steps.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        return when(site.steps > 1 and site.spec.return_sequences)

    def retreat(self, t: int, dy: Array, carry: State, partials: list[Array]) -> State:
        return super().retreat(t, dy * (t == self.steps - 1), carry, partials)


class UpstreamMisplaced(Fault, Cell, id="upstream-grad-misplaced", stage="backward"):
    """The output's derivative enters at the wrong steps.

    Fix: Add dy[t] at step t; without return_sequences, add dy at the last step only.
    Needs: two steps.
    """

    source_steps: list[int]

    @classmethod
    def variants(cls, site: Site) -> Variants:
        if (steps := site.steps) > 1:
            yield Variant("the last step's, at every step", source_steps=[-1] * steps)
            yield Variant("in reverse order", source_steps=list(reversed(range(steps))))
            if site.spec.return_sequences:
                yield Variant("the first step's, at every step", source_steps=[0] * steps)

    def backward(self, dy: Array, d_final: State | None) -> State:
        return super().backward(dy[self.source_steps], d_final)


class CarryNotCleared(Fault, Cell, id="bptt-carry-accumulated", stage="backward"):
    """The carried dh is added to the buffer of the step after, so old carries pile up.

    Fix: Assign dh at each step; do not add to it.
    Needs: three steps.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        return when(site.steps > 2)

    def retreat(self, t: int, dy: Array, carry: State, partials: list[Array]) -> State:
        dh, *rest = super().retreat(t, dy, carry, partials)
        return [dh + carry[0], *rest]


class DropoutCarryUnmasked(Fault, Cell, id="dropout-carry-unmasked", stage="backward"):
    """The dropout mask is applied to dy but not to the derivative from the next step.

    Fix: Sum both derivatives first, then multiply by the mask.
    Needs: dropout with a stored mask, over two steps.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        return when(site.steps > 1 and site.spec.stored_mask and not site.node.masks)

    def retreat(self, t: int, dy: Array, carry: State, partials: list[Array]) -> State:
        return self.step_back(t, [carry[0] + self.blends[0].keep[t] * dy, *carry[1:]], *partials)


class FinalStateIgnored(Tampering, id="final-state-grad-ignored", stage="backward"):
    """The derivative of a returned state is ignored.

    Fix: Start the backward pass from the incoming dh and dc of the final state, not from zero.
    Needs: a loss that depends on a returned state.
    """

    ignored: list[int]

    @classmethod
    def variants(cls, site: Site) -> Variants:
        if isinstance(site.spec, RecurrentSpec | SRUSpec):
            used = [n for n, shares in enumerate(site.node.consumers) if n and shares]
            if len(used) > 1:
                yield Variant("every state", ignored=used)
            yield from (Variant(f"output {n}", ignored=[n]) for n in used)

    def dys(self, dys: list[Array]) -> list[Array]:
        return [dy * (n not in self.ignored) for n, dy in enumerate(dys)]


class BidirectionalDyOverwritten(
    Fault, recurrent.Sequence, id="bidirectional-dy-overwritten", stage="backward"
):
    """The first direction's dx overwrites dy before the second direction has read it.

    Fix: Give dx a buffer of its own.
    Needs: a bidirectional sequence output, concatenated.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        spec = site.spec
        return when(spec.bidirectional and spec.return_sequences and spec.merge_mode == "concat")

    def unmerge(self, dys: list[Array], ahead: Array, reverse: Array) -> list[Array]:
        self.shared_buffer = dys[0].copy()
        return super().unmerge([self.shared_buffer], ahead, reverse)

    def direction(
        self, way: str, x: Array, weights: Weights, initial: State, mask: Array | None
    ) -> Forward:
        outputs, back = super().direction(way, x, weights, initial, mask)

        def overwriting(dys: list[Array]) -> Derivatives:
            dxs, gradients = back(dys)
            buffer = self.shared_buffer.reshape(-1)
            buffer[: dxs[0].size] = dxs[0].ravel()[: buffer.size]
            return dxs, gradients

        return outputs, overwriting


class BidirectionalDxOverwritten(
    Fault, recurrent.Sequence, id="bidirectional-dx-overwritten", stage="backward"
):
    """dx holds one direction's share only.

    Fix: Add the dx of both directions.
    Needs: a bidirectional layer.
    """

    kept_direction: int

    @classmethod
    def variants(cls, site: Site) -> Variants:
        if site.spec.bidirectional:
            yield Variant("the reverse one's", kept_direction=1)
            yield Variant("the forward one's", kept_direction=0)

    def join_derivatives(self, dxs: list[Array]) -> Array:
        return dxs[self.kept_direction]
