"""Mistakes in what a sequence layer does around its cell: state, direction, masks and output."""

from collections.abc import Iterator

import numpy as np

from nntr.faults.base import (
    Fault,
    Misreading,
    Site,
    Stage,
    Tampering,
    Variant,
    Variants,
    added,
    when,
)
from nntr.layers import recurrent
from nntr.layers.base import Forward, Weights
from nntr.layers.cells import CellWeights
from nntr.layers.scan import Blend, State
from nntr.spec.recurrent import RecurrentSpec, SequenceSpec
from nntr.trace.base import Array

Gradients = tuple[Array, State, CellWeights]


def _state_choices(site: Site, stage: Stage, prefix: str = "") -> Iterator[Variant]:
    states = site.spec.states()
    yield Variant(" and ".join(prefix + s for s in states), None, stage, leaking=range(len(states)))
    for n, state in enumerate(states if len(states) > 1 else ""):
        yield Variant(prefix + state, None, stage, leaking=[n])


class Leaky(Fault, recurrent.Sequence):
    leaking: list[int]
    in_backward = False

    def leaked(self, left_over: State | None, proper: State | None) -> State | None:
        if not left_over:
            return proper
        proper = proper or [0 * state for state in left_over]
        return [
            left + self.in_backward * right if n in self.leaking else right
            for n, (left, right) in enumerate(zip(left_over, proper))
        ]


class LeaksBetweenCalls(Leaky):
    remembers = True

    def sweep(
        self, way: str, x: Array, w: CellWeights, initial: State | None, blends: list[Blend]
    ) -> recurrent.Sweep:
        left_over: dict[str, State] = vars(self).setdefault("left_over", {})
        if not self.in_backward:
            sweep = super().sweep(way, x, w, self.leaked(left_over.get(way), initial), blends)
            left_over[way] = sweep.final
            return sweep
        sweep = super().sweep(way, x, w, initial, blends)

        def back(dh: Array, d_final: State | None) -> Gradients:
            gradients = sweep.back(dh, self.leaked(left_over.get(way), d_final))
            left_over[way] = gradients[1]
            return gradients

        return sweep._replace(back=back)


class StateLeaksBetweenCalls(LeaksBetweenCalls, id="state-leaks-between-calls"):
    """Each call starts from the final state of the call before.

    Fix: Reset the state at the start of every sequence.
    Needs: two iterations.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        return [] if site.spec.stateful else _state_choices(site, "forward")


class CarryLeaksBetweenCalls(LeaksBetweenCalls, id="carry-leaks-between-calls", stage="backward"):
    """Each backward pass starts from the state derivative that the one before left behind.

    Fix: Clear dh and dc at the start of every backward pass.
    Needs: two iterations.
    """

    in_backward = True

    @classmethod
    def variants(cls, site: Site) -> Variants:
        return _state_choices(site, "backward", "d")


class LeaksBetweenRows(Leaky):
    def sweep(
        self, way: str, x: Array, w: CellWeights, initial: State | None, blends: list[Blend]
    ) -> recurrent.Sweep:
        rows = [slice(row, row + 1) for row in range(x.shape[1])]
        sweeps: list[recurrent.Sweep] = []
        for row in rows:
            start = initial and [state[row] for state in initial]
            if sweeps and not self.in_backward:
                start = self.leaked(sweeps[-1].final, start)
            own = [Blend(keep[:, row], hold[:, row]) for keep, hold in blends]
            sweeps.append(super().sweep(f"{way}{row}", x[:, row], w, start, own))

        def back(dh: Array, d_final: State | None) -> Gradients:
            parts: list[Gradients] = []
            for row, sweep in zip(rows, sweeps):
                end = d_final and [d[row] for d in d_final]
                if parts and self.in_backward:
                    end = self.leaked(parts[-1][1], end)
                parts.append(sweep.back(dh[:, row], end))
            dxs, d_initials, gradients = zip(*parts)
            summed = CellWeights(*added(gradients))
            return np.hstack(dxs), list(map(np.vstack, zip(*d_initials))), summed

        final = list(map(np.vstack, zip(*(sweep.final for sweep in sweeps))))
        return recurrent.Sweep(np.hstack([sweep.h for sweep in sweeps]), final, back)


class StateLeaksBetweenRows(LeaksBetweenRows, id="state-leaks-between-rows"):
    """Each sample of the batch starts from the final state of the sample before.

    Fix: Reset the state inside the loop over the batch.
    Needs: a batch of two.
    """

    broad = True

    @classmethod
    def variants(cls, site: Site) -> Variants:
        return _state_choices(site, "forward") if site.x[0] > 1 else []


class CarryLeaksBetweenRows(LeaksBetweenRows, id="carry-leaks-between-rows", stage="backward"):
    """Each sample's backward pass starts from the state derivative of the sample before.

    Fix: Clear dh and dc inside the loop over the batch.
    Needs: a batch of two.
    """

    broad = in_backward = True

    @classmethod
    def variants(cls, site: Site) -> Variants:
        return _state_choices(site, "backward", "d") if site.x[0] > 1 else []


class InitialStateIgnored(Tampering, id="initial-state-ignored"):
    """The layer starts from zero, though it is given a state.

    Fix: Start from the state inputs or, in a stateful layer, from the last call's final state.
    Needs: a non-zero initial state, or a stateful layer and two iterations.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        spec = site.spec
        return when(isinstance(spec, RecurrentSpec) and (site.node.inputs[1:] or spec.running()))

    def inputs(self, inputs: list[Array]) -> list[Array]:
        return [inputs[0], *(0 * state for state in inputs[1:])]

    def weights(self, weights: Weights) -> Weights:
        return weights | {name: 0 * weights[name] for name in self.spec.running()}


class MaskIgnored(Tampering, id="mask-ignored"):
    """Padded steps are treated as real ones.

    Fix: At a padded step keep the state, and leave the step out of losses and averages.
    Needs: a mask with a padded step.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        return when(site.node.masks)

    def forward(self, inputs: list[Array], weights: Weights, mask: Array | None) -> Forward:
        return self.inner.forward(inputs, weights, None)


class MaskAsLength(Tampering, id="mask-as-length"):
    """The mask is reduced to a length, which is right only for trailing padding.

    Fix: Test the mask at every step.
    Needs: a padded step before a real one.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        return when(site.node.masks)

    def forward(self, inputs: list[Array], weights: Weights, mask: Array | None) -> Forward:
        assert mask is not None
        return self.inner.forward(inputs, weights, np.sort(mask)[:, ::-1])


class FirstStepSkipped(Tampering, id="first-step-skipped"):
    """The time loop starts at step 1.

    Fix: Run it from step 0.
    Needs: two steps.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        return when(site.steps > 1)

    def forward(self, inputs: list[Array], weights: Weights, mask: Array | None) -> Forward:
        batch, _, steps, _ = inputs[0].shape
        later = np.broadcast_to(np.arange(steps) > 0, (batch, steps))
        return self.inner.forward(inputs, weights, later if mask is None else later & mask)


class MaskedOutput(Misreading, id="masked-output-convention"):
    """At a padded step the output is zero where it should repeat, or the reverse.

    Fix: Repeat the last real output, unless zero_output_for_mask is set.
    Needs: a sequence output with padding after a real step.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        if isinstance(site.spec, SequenceSpec) and site.node.masks:
            yield Variant(zero_output_for_mask=not site.spec.zero_output_for_mask)


class BidirectionalLastStep(Misreading, id="bidirectional-last-step"):
    """The reverse half of the last output is taken at the other end of the sequence.

    Fix: Keras returns the reverse pass's final state (input step 0); nntrainer its first.
    Needs: a bidirectional layer without return_sequences, over two steps.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        if site.steps > 1 and site.spec.bidirectional and not site.spec.return_sequences:
            by_row = site.spec.last_output == "last_row"
            yield Variant(last_output="final_state" if by_row else "last_row")


class MergeModeWrong(Misreading, id="merge-mode-wrong"):
    """The two directions are merged in another way than the model's.

    Fix: Follow merge_mode.
    Needs: a bidirectional layer that sums, averages or multiplies.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        modes = ("sum", "ave", "mul")
        if isinstance(site.spec, SequenceSpec) and site.spec.merge_mode in modes:
            yield from (Variant(m, merge_mode=m) for m in modes if m != site.spec.merge_mode)


class DirectionWrong(Misreading, id="direction-wrong"):
    """The steps are processed in the opposite order.

    Fix: Run from step 0 up, or with go_backwards from the last step down.
    Needs: two steps.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        if site.steps > 1 and not site.spec.bidirectional:
            yield Variant(go_backwards=not site.spec.go_backwards)


class BackwardOutputOrder(Fault, recurrent.Sequence, id="backward-output-order"):
    """The outputs of a backward pass through the sequence come in the opposite order.

    Fix: With go_backwards keep processing order; in a bidirectional layer restore input order.
    Needs: go_backwards or a bidirectional layer, with a sequence output.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        spec = site.spec
        return when(spec.return_sequences and (spec.go_backwards or spec.bidirectional))

    def output_rows(self, way: str) -> slice:
        return slice(None, None, -1 if self.spec.go_backwards else 1)


class LastOutputWrongStep(Fault, recurrent.Sequence, id="last-output-wrong-step"):
    """The single output is not the last step's.

    Fix: Return the state after the final step.
    Needs: two steps, without return_sequences.
    """

    row: slice

    @classmethod
    def variants(cls, site: Site) -> Variants:
        if site.steps > 1 and not site.spec.return_sequences and not site.spec.bidirectional:
            yield Variant("it is the first step's", row=slice(1))
            if site.steps > 2:
                yield Variant("it is the one before the last", row=slice(-2, -1))

    def output_rows(self, way: str) -> slice:
        return self.row


class DropoutNotRescaled(Misreading, id="dropout-not-rescaled"):
    """The values that dropout keeps are not scaled up.

    Fix: Divide by 1 - dropout_rate.
    Needs: dropout with a stored mask.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        if (
            isinstance(site.spec, RecurrentSpec)
            and site.spec.stored_mask
            and site.spec.dropout_rate
        ):
            yield Variant(dropout_rate=0.0)
