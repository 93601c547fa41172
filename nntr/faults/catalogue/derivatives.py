"""Mistakes in the derivatives that any layer returns, and in how the graph sums them."""

from collections.abc import Iterable, Iterator
from typing import Self

import numpy as np
from msgspec.structs import replace

from nntr.faults.catalogue.layout import TRANSPOSITIONS, Move, gate_orders, matrices
from nntr.faults.forms.layer import Tampering
from nntr.faults.forms.network import NetworkFault
from nntr.faults.site import Site
from nntr.layers.base import AnyLayer, Derivatives, Forward, Weights
from nntr.spec.basic import FullyConnectedSpec
from nntr.spec.graph import Node
from nntr.spec.losses import LossSpec
from nntr.spec.model import SGDSpec
from nntr.spec.recurrent import RecurrentSpec
from nntr.spec.spatial import ConvolutionSpec
from nntr.trace.base import Array

Which = str | int  # a gradient by its weight's name, or a dx by its position


class Edited(Tampering):
    """Applies `edit` to the derivatives in `names`."""

    names: list[Which]

    def edit(self, name: Which, derivative: Array) -> Array:
        raise NotImplementedError

    def derivatives(self, dxs: list[Array], gradients: Weights) -> Derivatives:
        edited = [self.edit(n, dx) if n in self.names else dx for n, dx in enumerate(dxs)]
        return edited, {n: self.edit(n, g) if n in self.names else g for n, g in gradients.items()}


def _derivative_sets(site: Site) -> Iterator[tuple[str, list[Which]]]:
    if isinstance(site.spec, LossSpec):
        return
    for label, names in site.groups(site.node.gradients).items():
        yield f"the gradient of {label}", [*names]
    inputs = range(len(site.node.inputs))
    for n in inputs:
        yield f"dx_{n}" if n else "dx", [n]
    if len(inputs) > 1:
        yield "every dx", [*inputs]
    if site.node.gradients:
        yield "dx and every gradient", [*inputs, *site.node.gradients]


def _frozen_recurrent(site: Site) -> bool:
    return isinstance(site.spec, RecurrentSpec) and not site.spec.trainable


class Zeroed(Edited):
    def edit(self, name: Which, derivative: Array) -> Array:
        return np.zeros_like(derivative)


class FrozenRecurrentDx(Zeroed):
    """A frozen recurrent layer skips its backward pass, so its dx is zero.

    Fix: Compute the gates' derivatives and dx even when the weight gradients are not wanted.
    Needs: a recurrent layer with trainable = false.
    """

    id = "frozen-recurrent-dx"
    phase = "backward"

    @classmethod
    def variants(cls, site: Site) -> Iterable[Self]:
        if _frozen_recurrent(site):
            yield cls(names=[*range(len(site.node.inputs))])


class DerivativeDropped(Zeroed):
    """A derivative is never computed, and stays zero.

    Fix: Compute it, and check that nothing clears it afterwards.
    Needs: any layer.
    """

    id = "derivative-dropped"
    phase = "backward"

    @classmethod
    def variants(cls, site: Site) -> Iterable[Self]:
        if not _frozen_recurrent(site):
            yield from (cls(detail=label, names=names) for label, names in _derivative_sets(site))


class DerivativeScaled(Edited):
    """A derivative is multiplied by a constant.

    Fix: Sum gradients over batch and steps without averaging; only the loss divides.
    Needs: any layer.
    """

    id = "derivative-scaled"
    phase = "backward"

    @classmethod
    def variants(cls, site: Site) -> Iterable[Self]:
        for label, names in _derivative_sets(site):
            yield cls(detail=f"{label}, by {{}}", names=names, amount=0.75, fitted_from=1)

    def edit(self, name: Which, derivative: Array) -> Array:
        return self.amount * derivative


class DerivativeNotCleared(Edited):
    """A derivative still holds those of the earlier iterations.

    Fix: Zero its buffer before every backward pass.
    Needs: two iterations.
    """

    id = "gradient-not-cleared"
    phase = "backward"
    remembers = True
    totals: dict[Which, Array] = {}

    @classmethod
    def variants(cls, site: Site) -> Iterable[Self]:
        return (cls(detail=label, names=names) for label, names in _derivative_sets(site))

    def fresh(self) -> Self:
        return replace(self, totals={})

    def edit(self, name: Which, derivative: Array) -> Array:
        self.totals[name] = self.totals.get(name, 0) + derivative
        return self.totals[name]


class DerivativeMisplaced(Edited):
    """A derivative has the right values in another order than its tensor.

    Fix: Store each gradient in its weight's layout, and dx in the input's.
    Needs: two inputs and two outputs.
    """

    id = "derivative-layout"
    phase = "backward"
    broad = True
    move: Move

    @classmethod
    def variants(cls, site: Site) -> Iterable[Self]:
        trained = list(site.node.gradients)
        for label, names in site.groups(n for n in matrices(site) if n in trained).items():
            for how, move in TRANSPOSITIONS.items():
                yield cls(detail=f"the gradient of {label} as {how}", move=move, names=[*names])
        for order, move in gate_orders(site).items() if trained else ():
            yield cls(detail=f"the gradients' gates as {order}", move=move, names=[*trained])
        if site.steps > 1:
            yield cls(detail="dx reversed in time", move=lambda dx: dx[:, :, ::-1], names=[0])

    def edit(self, name: Which, derivative: Array) -> Array:
        return self.move(derivative)


class GradientOneRow(Tampering):
    """A weight gradient is assigned for each sample, so it keeps one sample's share.

    Fix: Accumulate over the batch with +=, and clear the buffer outside that loop.
    Needs: a batch of two.
    """

    id = "gradient-one-sample"
    phase = "backward"
    names: list[str]
    row: int

    @classmethod
    def variants(cls, site: Site) -> Iterable[Self]:
        for which, row in (("last", site.x[0] - 1), ("first", 0)) if site.x[0] > 1 else ():
            for label, names in site.groups(site.node.gradients).items():
                yield cls(detail=f"{label} from the {which} sample only", names=names, row=row)

    def forward(
        self, layer: AnyLayer, inputs: list[Array], weights: Weights, mask: Array | None
    ) -> Forward:
        outputs, back = layer.forward(inputs, weights, mask)
        kept = (np.arange(len(inputs[0])) == self.row)[:, None, None, None]

        def one_row(dys: list[Array]) -> Derivatives:
            _, of_row = back([dy * kept for dy in dys])
            dxs, gradients = back(dys)
            return dxs, gradients | {name: of_row[name] for name in self.names}

        return outputs, one_row


class UpdatedTooEarly(Tampering):
    """The weights are updated before dx is computed from them.

    Fix: Finish the layer's backward pass, then update.
    Needs: plain SGD.
    """

    id = "dx-uses-updated-weights"
    phase = "backward"
    rate: float
    names: list[str]

    @classmethod
    def variants(cls, site: Site) -> Iterable[Self]:
        # In these layers, dx is the last thing that the kernel is needed for.
        simple = isinstance(site.spec, FullyConnectedSpec | ConvolutionSpec | RecurrentSpec)
        if simple and site.node.gradients and isinstance(site.optimizer, SGDSpec):
            yield cls(rate=site.optimizer.learning_rate, names=site.named("kernel"))

    def forward(
        self, layer: AnyLayer, inputs: list[Array], weights: Weights, mask: Array | None
    ) -> Forward:
        weights = weights | {name: weights[name].copy() for name in self.names}
        outputs, back = layer.forward(inputs, weights, mask)

        def after_update(dys: list[Array]) -> Derivatives:
            _, gradients = back(dys)
            for name in self.names:
                weights[name] -= self.rate * gradients[name]  # in place, as the port does
            return back(dys)[0], gradients

        return outputs, after_update


class ForkOverwritten(NetworkFault):
    """An output with several consumers gets the derivative of only one.

    Fix: Sum the dx of all consumers.
    Needs: a fork.
    """

    id = "fork-derivative-overwritten"
    fork: str
    kept_share: int

    @classmethod
    def variants(cls, site: Site) -> Iterable[Self]:
        if any(len(shares) > 1 for shares in site.node.consumers):
            for which, share in (("first", 0), ("last", -1)):
                detail = f"the {which} in node order"
                yield cls(detail=detail, fork=site.node.name, kept_share=share)

    def shares(self, node: Node, shares: list[Array]) -> list[Array]:
        return [shares[self.kept_share]] if node.name == self.fork else shares


class SharedOverwritten(NetworkFault):
    """A shared weight's gradient holds one user's share only.

    Fix: Clear it once per iteration, and add every user's share.
    Needs: shared weights.
    """

    id = "shared-gradient-overwritten"
    keeps_first_user: bool

    @classmethod
    def variants(cls, site: Site) -> Iterable[Self]:
        node = site.node
        users = [other for other in site.graph.nodes if other.gradients is node.gradients]
        if node.stores_weights and node.gradients and len(users) > 1:
            yield cls(detail="the first user's", keeps_first_user=True)
            yield cls(detail="the last user's", keeps_first_user=False)

    def accumulate(self, total: Array, part: Array, summed: Array) -> Array:
        return part if self.keeps_first_user else total


class PenaltyHalved(NetworkFault):
    """The L2 penalty's gradient is l2·w, as if the penalty had a factor of one half.

    Fix: Keras's penalty is l2·Σw², so its gradient is 2·l2·w.
    Needs: an L2 regularizer.
    """

    id = "l2-gradient-halved"

    @classmethod
    def variants(cls, site: Site) -> Iterable[Self]:
        return cls.when(site.node.penalty)

    def penalty_factors(self, l1: float, l2: float) -> tuple[float, float]:
        return l1, l2 / 2
