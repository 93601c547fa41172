"""Mistakes inside one step of a cell's backward pass, and in its weight gradients."""

from collections.abc import Callable
from itertools import combinations

import numpy as np

from nntr.faults.base import Fault, Fit, Site, Variant, Variants, when
from nntr.faults.families import activations
from nntr.faults.families.layout import TRANSPOSITIONS, Move, block_transpositions
from nntr.layers.cells import CELLS, GRU, Cell, CellWeights, Path
from nntr.layers.scan import Partials, State
from nntr.trace.base import Array

_PATHS = {
    "cell": "dh's share of dc",
    "carry": "the direct path to the old state",
    "reset_path": "the path through the reset product",
}


def _paths(site: Site) -> dict[str, str]:
    """A description of each of the cell's local derivatives, by name."""
    names = CELLS[site.spec.cell].path_names
    return {name: _PATHS.get(name, f"the {name} gate's derivative") for name in names}


def _sloped_paths(site: Site) -> dict[str, str]:
    return {n: label for n, label in _paths(site).items() if n not in ("carry", "reset_path")}


class GRUCandidateElementwise(Fault, GRU, id="gru-candidate-grad-elementwise", stage="backward"):
    """The candidate's derivative is multiplied elementwise by weight_hh, not by its transpose.

    Fix: Use the matrix product dag Rgᵀ.
    Needs: a GRU with two units and two steps.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        return when(site.spec.unit > 1)

    def through_candidate(self, v: Array) -> Array:
        return v * self.RT[self.split :].diagonal()


class LosesTerms(Fault, GRU):
    lost_terms: tuple[str, ...]

    def partials(self, span: slice) -> Partials:
        partials = super().partials(span)
        if "direct" in self.lost_terms:
            partials["carry"] = 0 * partials["carry"]
        if "reset" in self.lost_terms and not self.reset_after:
            partials["reset_path"] = 0 * partials["reset_path"]
        return partials

    def through_candidate(self, v: Array) -> Array:
        return super().through_candidate(v) * (
            not self.reset_after or "reset" not in self.lost_terms
        )

    def through_gates(self, dzr: Array) -> Array:
        return super().through_gates(dzr) * ("gates" not in self.lost_terms)


class GRUResetPathOverwritten(LosesTerms, id="gru-reset-path-overwritten", stage="backward"):
    """The reset-gate path of dh is overwritten.

    Fix: Add the candidate's term, r·(dag Rgᵀ), to z·dh and the gates' term; use += for all three.
    Needs: a GRU with two steps.
    """

    lost_terms = ("reset",)
    z_is_its_slope = False

    @classmethod
    def variants(cls, site: Site) -> Variants:
        yield Variant()
        # nntrainer's activation derivatives work in place, so a late z·dh reads z(1 - z).
        yield Variant("and z·dh is formed after z has become its slope", z_is_its_slope=True)

    def partials(self, span: slice) -> Partials:
        partials = super().partials(span)
        if self.z_is_its_slope:
            partials["carry"] = self.S.slope(self.a[span, 0], self.y[span, 0], None)
        return partials


class GRUStateTermLost(LosesTerms, id="gru-dh-term-lost", stage="backward"):
    """The derivative of the old state lacks some of its three terms.

    Fix: Sum z·dh, the gates' term and the candidate's term; use += for all three.
    Needs: a GRU with two steps.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        terms = {"direct": "z·dh", "gates": "the gates' term", "reset": "the candidate's term"}
        for lost in [("direct",), ("gates",), *combinations(terms, 2)]:
            yield Variant("it lacks " + " and ".join(terms[term] for term in lost), lost_terms=lost)


class PathScaled(Fault, Cell):
    scaled_path: str
    path_factor = 0.0

    def partials(self, span: slice) -> Partials:
        partials = super().partials(span)
        return partials | {self.scaled_path: self.path_factor * partials[self.scaled_path]}


class TermDropped(PathScaled, id="backward-term-dropped", stage="backward"):
    """One term of the cell's backward step is missing.

    Fix: Differentiate through every gate, and through the cell state.
    Needs: a GRU or LSTM with two steps.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        if len(paths := _sloped_paths(site)) > 1:
            yield from (Variant(label, scaled_path=name) for name, label in paths.items())


class TermScaled(PathScaled, id="backward-term-scaled", stage="backward"):
    """One term of the cell's backward step is multiplied by a constant.

    Fix: Remove the factor, or correct the sign.
    Needs: two steps.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        for name, label in _paths(site).items():
            yield Variant(f"{label}, by {{}}", Fit("path_factor", 1.0, 0.75), scaled_path=name)


class GateSlopeWrong(Fault, Cell, id="gate-slope-wrong", stage="backward"):
    """One term of the cell's backward step has the wrong activation slope.

    Fix: Use y(1 - y) for a sigmoid gate and 1 - y² for tanh, at that gate's own output.
    Needs: a GRU or LSTM with two steps.
    """

    broad = True
    sloped_path: str
    slope_change: list[activations.Change]

    @classmethod
    def variants(cls, site: Site) -> Variants:
        changes = {
            "has no slope": activations.slope_missing,
            "activates twice": activations.slope_at_output,
            "has the other activation's slope": activations.slope_of_the_other,
        }
        paths = _sloped_paths(site)
        if site.spec.cell != "lstm":  # there the activation has one use, and its own faults
            paths = {name: paths[name] for name in paths if name in ("update", "reset")}
        for name, label in paths.items():
            for how, change in changes.items():
                yield Variant(f"{label} {how}", sloped_path=name, slope_change=[change])
        if "cell" in paths:
            detail, change = (
                f"{paths['cell']} has 1 - c² for 1 - tanh(c)²",
                activations.slope_at_input,
            )
            yield Variant(detail, sloped_path="cell", slope_change=[change])

    def paths(self, span: slice) -> dict[str, Path]:
        paths = super().paths(span)
        path = paths[self.sloped_path]
        assert path.activation
        changed = path._replace(activation=self.slope_change[0](path.activation))
        return paths | {self.sloped_path: changed}


def _gate(index: int) -> Callable[[Cell], Array]:
    return lambda cell: cell.y[:, index]


def _slope(index: int) -> Callable[[Cell], Array]:
    """A gate that an in-place derivative has overwritten. The candidate is gate 2."""
    return lambda cell: (cell.A if index == 2 else cell.S).slope(
        cell.a[:, index], cell.y[:, index], None
    )


def _gates(names: str) -> dict[str, Callable[[Cell], Array]]:
    slopes = {f"the slope of {name}": _slope(n) for n, name in enumerate(names)}
    return {name: _gate(n) for n, name in enumerate(names)} | slopes


def _shifted(index: int, by: int) -> Callable[[Cell], Array]:
    return lambda cell: np.roll(cell.y[:, index], by, axis=0)


_ANY_CELL: dict[str, Callable[[Cell], Array]] = {
    "1": lambda cell: np.ones_like(cell.new[0]),
    "the old h": lambda cell: cell.old[0],
    "the new h": lambda cell: cell.new[0],
}
_VALUES = {
    "lstm": _ANY_CELL | _gates("ifgo") | {
        "the old c": lambda cell: cell.old[1],
        "the new c": lambda cell: cell.new[1],
        "the activated old c": lambda cell: cell.A(cell.old[1]),
        "the activated new c": lambda cell: cell.A(cell.new[1]),
        "1 - f": lambda cell: 1 - cell.y[:, 1],
        "the f of the step before": _shifted(1, 1),
    },
    "gru": _ANY_CELL | _gates("zrg") | {
        "1 - z": lambda cell: 1 - cell.y[:, 0],
        "-g": lambda cell: -cell.y[:, 2],
        "the new h - g": lambda cell: cell.new[0] - cell.y[:, 2],
        "the old h - g": lambda cell: cell.old[0] - cell.y[:, 2],
        "h Rg without its bias": lambda cell: cell.old[0] @ cell.w.R[:, 2 * cell.units :],
    },
}  # fmt: skip
_CORRECT_FACTORS = {
    "lstm": ("g", "the old c", "i", "the activated new c", "o", "f"),
    "gru": ("the old h - g", "", "1 - z", "z", "r"),
}


class FactorWrong(Fault, Cell, id="backward-factor-wrong", stage="backward"):
    """One term of the cell's backward step is multiplied by the wrong value.

    Fix: Take the factor from the equations in docs/layers.md, and mind old against new state.
    Needs: a GRU or LSTM with three steps.
    """

    broad = True
    factored_path: str
    wrong_factor: list[Callable[[Cell], Array]]

    @classmethod
    def variants(cls, site: Site) -> Variants:
        cell = site.spec.cell
        for (name, label), correct in zip(_paths(site).items(), _CORRECT_FACTORS.get(cell, ())):
            if not correct and not getattr(site.spec, "reset_after", False):
                correct = "the old h"
            for wrong, value in _VALUES[cell].items():
                if wrong != correct:
                    detail = f"{label} uses {wrong} for {correct or 'h Rg + bias_hh'}"
                    yield Variant(detail, factored_path=name, wrong_factor=[value])

    def paths(self, span: slice) -> dict[str, Path]:
        paths = super().paths(span)
        path, value = paths[self.factored_path], self.wrong_factor[0](self)[span]
        wrong = path._replace(factor=value) if path.activation else path._replace(y=value)
        return paths | {self.factored_path: wrong}


class BackwardUntransposed(Fault, Cell, id="backward-weights-untransposed", stage="backward"):
    """The backward pass multiplies by weight_hh where it needs the transpose.

    Fix: Compute dh = da Rᵀ.
    Needs: two units and two steps.
    """

    misread: list[Move]

    @classmethod
    def variants(cls, site: Site) -> Variants:
        if site.spec.gates() and site.spec.unit > 1:
            reshapes = TRANSPOSITIONS if len(site.spec.gates()) > 1 else {}
            for label, move in (block_transpositions(site) | reshapes).items():
                yield Variant(label, misread=[move])

    def backward(self, dy: Array, d_final: State | None) -> State:
        correct, self.w = self.w, self.w._replace(R=self.misread[0](self.w.R))
        d_initial = super().backward(dy, d_final)
        self.w = correct
        return d_initial


class RecurrentGradientCurrentH(Fault, Cell, id="recurrent-grad-uses-current-h", stage="backward"):
    """The gradient of weight_hh uses each step's new state instead of its old one.

    Fix: Accumulate h[t-1]ᵀ da[t].
    Needs: any cell.
    """

    in_candidate_too = False

    @classmethod
    def variants(cls, site: Site) -> Variants:
        yield Variant(in_candidate_too=True)
        if site.spec.cell == "gru" and not getattr(site.spec, "reset_after", False):
            yield Variant("in the gates only")

    def recurrent_gradients(self, h: Array, da: Array, dbi: Array) -> tuple[Array, Array]:
        if isinstance(self, GRU) and not self.reset_after and self.in_candidate_too:
            self.q = self.y[:, 1] * self.states[0]
        return super().recurrent_gradients(self.states[0].reshape(h.shape), da, dbi)


class GRUGradientUngated(Fault, GRU, id="gru-recurrent-grad-ungated", stage="backward"):
    """The candidate's recurrent gradient leaves out the reset gate.

    Fix: With reset_after use dag·r for weight_hh and bias_hh; without it use (r·h)ᵀ dag.
    Needs: a GRU with two steps.
    """

    ungated: tuple[str, ...]

    @classmethod
    def variants(cls, site: Site) -> Variants:
        yield Variant("weight_hh", ungated=("R",))
        if "bias_hh" in site.parameters and site.spec.reset_after:
            yield Variant("bias_hh", ungated=("b",))
            yield Variant("weight_hh and bias_hh", ungated=("R", "b"))

    def recurrent_gradients(self, h: Array, da: Array, dbi: Array) -> tuple[Array, Array]:
        dR, dbh = super().recurrent_gradients(h, da, dbi)
        return h.T @ da if "R" in self.ungated else dR, dbi if "b" in self.ungated else dbh


class WeightGradientOverwritten(Fault, Cell, id="weight-grad-overwritten", stage="backward"):
    """A weight gradient is assigned at each step, so it keeps one step's share.

    Fix: Accumulate over the steps with +=.
    Needs: two steps.
    """

    kept_steps: slice
    overwritten: tuple[str, ...]

    @classmethod
    def variants(cls, site: Site) -> Variants:
        sets = {
            "every gradient": CellWeights._fields,
            "weight_ih": ("W",),
            "weight_hh": ("R",),
            "the biases": ("bi", "bh"),
            "the matrices": ("W", "R"),
        }
        kept = {
            "the first step": slice(1),
            "the last step": slice(-1, None),
            "the second step": slice(1, 2),
            "all but the first step": slice(1, None),
            "all but the last step": slice(-1),
        }
        for which, steps in kept.items() if site.steps > 1 else ():
            for label, names in sets.items():
                yield Variant(f"{label} from {which} only", kept_steps=steps, overwritten=names)

    def gradients(self) -> tuple[Array, CellWeights]:
        dx, summed = super().gradients()
        lost = np.ones(self.steps, bool)
        lost[self.kept_steps] = False
        self.flat[lost] = 0
        if isinstance(self, GRU):
            self.v[lost] = 0
        _, partial = super().gradients()
        return dx, summed._replace(**{name: getattr(partial, name) for name in self.overwritten})
