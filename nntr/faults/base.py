"""What a fault is. It holds the mistake and nothing else; its docstring is what the user reads.

A fault takes one of three forms:

- a subclass of a layer, cell, optimizer or network that overrides the method it gets wrong;
- a `Tampering`, which wraps any layer and changes what goes in or comes out;
- a `Misreading`, which runs correct code with other options than the model's.
"""

import inspect
from collections.abc import Iterable
from typing import Any, ClassVar, Literal, NamedTuple

from nntr.layers.base import Derivatives, Forward, Layer, Weights
from nntr.spec.base import Shape, is_bias
from nntr.spec.graph import Graph, Node
from nntr.spec.recurrent import SequenceSpec
from nntr.trace.base import Array

Stage = Literal["forward", "backward", "update"]
CATALOGUE: dict[str, type["Fault"]] = {}


class Site(NamedTuple):
    """Where a fault might sit. For an optimizer's fault, `spec` is the optimizer's."""

    graph: Graph
    node: Node
    spec: Any

    @property
    def x(self) -> Shape:
        return self.graph.slots[self.node.inputs[0]].shape

    @property
    def y(self) -> Shape:
        return self.graph.slots[self.node.outputs[0]].shape

    @property
    def steps(self) -> int:
        """How many steps the layer's own time loop takes."""
        return self.x[2] if isinstance(self.spec, SequenceSpec) else 1

    @property
    def parameters(self) -> dict[str, Shape]:
        """The weights that are no masks or state, whether or not the layer is frozen."""
        return {
            name: self.graph.slots[key].shape
            for name, key in self.node.weights.items()
            if name not in self.spec.running() and not name.endswith("_mask")
        }

    @property
    def biases(self) -> list[str]:
        return [name for name in self.parameters if is_bias(name)]


class Fit(NamedTuple):
    """A number that diagnosis fits to the candidate."""

    attribute: str
    correct: float
    example: float  # what `nntr mutate` injects, and the fit's first probe


class Variant:
    """One spelling of a fault. `settings` become attributes of the faulty object."""

    def __init__(
        self, detail: str = "", fit: Fit | None = None, stage: Stage | None = None, **settings: Any
    ) -> None:
        self.detail, self.fit, self.stage, self.settings = detail, fit, stage, settings


Variants = Iterable[Variant]
SCALE = Fit("factor", 1.0, 0.75)


class Fault:
    id: ClassVar[str]
    stage: ClassVar[Stage]
    remembers: ClassVar[bool] = False  # does it carry anything from one iteration to the next?
    # A family of many spellings: listed after the others, and never the second of a pair.
    broad: ClassVar[bool] = False
    may_be_meant: ClassVar[bool] = False  # an approximation, for which a tolerance is suggested

    def __init_subclass__(cls, id: str = "", stage: Stage = "forward") -> None:
        if id:
            cls.id, cls.stage = id, stage
            CATALOGUE[id] = cls

    @classmethod
    def variants(cls, site: Site) -> Variants:
        """The spellings that could apply here, the most common first."""
        return [Variant()]

    @classmethod
    def sentences(cls) -> tuple[str, str, str]:
        """The mistake, its fix, and the kind of case that exposes it."""
        text = " ".join(inspect.cleandoc(cls.__doc__ or "").split())
        summary, _, rest = text.partition(" Fix: ")
        fix, _, exposure = rest.partition(" Needs: ")
        return summary, fix, exposure


def added(parts: Iterable[Iterable[Array]]) -> list[Array]:
    """Several lists of arrays, summed position by position."""
    return [sum(column[1:], column[0]) for column in zip(*parts)]


def when(condition: object) -> Variants:
    return [Variant()] if condition else []


class Misreading(Fault):
    """Each variant's settings replace keys of the layer's section, or of the optimizer's."""


class Tampering(Fault, Layer):
    def __init__(self, inner: Layer, settings: dict[str, Any]) -> None:
        super().__init__(inner.spec)
        self.inner = inner
        vars(self).update(settings)

    def forward(self, inputs: list[Array], weights: Weights, mask: Array | None) -> Forward:
        outputs, back = self.inner.forward(self.inputs(inputs), self.weights(weights), mask)
        return self.outputs(outputs), lambda dys: self.derivatives(*back(self.dys(dys)))

    def inputs(self, inputs: list[Array]) -> list[Array]:
        return inputs

    def weights(self, weights: Weights) -> Weights:
        return weights

    def outputs(self, outputs: list[Array]) -> list[Array]:
        return outputs

    def dys(self, dys: list[Array]) -> list[Array]:
        return dys

    def derivatives(self, dxs: list[Array], gradients: Weights) -> Derivatives:
        return dxs, gradients


def groups(names: Iterable[str]) -> dict[str, list[str]]:
    """The sets of weights that one line of code tends to get wrong together, by description."""
    names = list(names)
    biases = [name for name in names if is_bias(name)]
    found = {"every weight": names, "the biases": biases}
    found["the matrices"] = [name for name in names if name not in biases]
    for name in names:
        if f"reverse_{name}" in names:
            found[f"{name} of both directions"] = [name, f"reverse_{name}"]
    several = {tuple(members): label for label, members in found.items() if len(members) > 1}
    singles = {name: [name] for name in names}
    return {label: list(members) for members, label in several.items()} | singles
