"""Mistakes in the derivatives that any layer returns, and in how the graph sums them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from nntr.faults.base import SCALE, Fault, Site, Tampering, Variant, Variants, groups, when
from nntr.faults.families.layout import TRANSPOSITIONS, Move, gate_orders, matrices
from nntr.layers.base import Derivatives, Forward, Weights
from nntr.spec.graph import Node
from nntr.spec.losses import LossSpec
from nntr.spec.model import SGDSpec
from nntr.spec.recurrent import RecurrentSpec
from nntr.trace.base import Array
from nntr.train.network import Network


class Edited(Tampering):
    """Applies `edit` to the gradients in `names`, and to the dx whose positions are listed."""

    names: list[str | int]

    def edit(self, name: str | int, derivative: Array) -> Array:
        raise NotImplementedError

    def derivatives(self, dxs: list[Array], gradients: Weights) -> Derivatives:
        edited = [self.edit(n, dx) if n in self.names else dx for n, dx in enumerate(dxs)]
        return edited, {n: self.edit(n, g) if n in self.names else g for n, g in gradients.items()}


def _derivative_sets(site: Site) -> Iterator[tuple[str, list[Any]]]:
    if isinstance(site.spec, LossSpec):
        return
    for label, names in groups(site.node.gradients).items():
        yield f"the gradient of {label}", names
    inputs = list(range(len(site.node.inputs)))
    yield from (("dx" + (f"_{n}" if n else ""), [n]) for n in inputs)
    if len(inputs) > 1:
        yield "every dx", inputs
    if site.node.gradients:
        yield "dx and every gradient", [*inputs, *site.node.gradients]


def _frozen_recurrent(site: Site) -> bool:
    return isinstance(site.spec, RecurrentSpec) and not site.spec.trainable


class Zeroed(Edited):
    def edit(self, name: str | int, derivative: Array) -> Array:
        return np.zeros_like(derivative)


class FrozenRecurrentDx(Zeroed, id="frozen-recurrent-dx", stage="backward"):
    """A frozen recurrent layer skips its backward pass, so its dx is zero.

    Fix: Compute the gates' derivatives and dx even when the weight gradients are not wanted.
    Needs: a recurrent layer with trainable = false.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        if _frozen_recurrent(site):
            yield Variant(names=list(range(len(site.node.inputs))))


class DerivativeDropped(Zeroed, id="derivative-dropped", stage="backward"):
    """A derivative is never computed, and stays zero.

    Fix: Compute it, and check that nothing clears it afterwards.
    Needs: any layer.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        if not _frozen_recurrent(site):
            yield from (Variant(label, names=names) for label, names in _derivative_sets(site))


class DerivativeScaled(Edited, id="derivative-scaled", stage="backward"):
    """A derivative is multiplied by a constant.

    Fix: Sum gradients over batch and steps without averaging; only the loss divides.
    Needs: any layer.
    """

    factor: float

    @classmethod
    def variants(cls, site: Site) -> Variants:
        for label, names in _derivative_sets(site):
            yield Variant(f"{label}, by {{}}", SCALE, names=names)

    def edit(self, name: str | int, derivative: Array) -> Array:
        return self.factor * derivative


class DerivativeNotCleared(Edited, id="gradient-not-cleared", stage="backward"):
    """A derivative still holds those of the earlier iterations.

    Fix: Zero its buffer before every backward pass.
    Needs: two iterations.
    """

    remembers = True

    @classmethod
    def variants(cls, site: Site) -> Variants:
        return (Variant(label, names=names) for label, names in _derivative_sets(site))

    def edit(self, name: str | int, derivative: Array) -> Array:
        totals = vars(self).setdefault("totals", {})
        totals[name] = totals.get(name, 0) + derivative
        return totals[name]


class DerivativeMisplaced(Edited, id="derivative-layout", stage="backward"):
    """A derivative has the right values in another order than its tensor.

    Fix: Store each gradient in its weight's layout, and dx in the input's.
    Needs: two inputs and two outputs.
    """

    broad = True
    move: Move

    @classmethod
    def variants(cls, site: Site) -> Variants:
        trained = list(site.node.gradients)
        for label, names in groups(n for n in matrices(site) if n in trained).items():
            for how, move in TRANSPOSITIONS.items():
                yield Variant(f"the gradient of {label} as {how}", move=move, names=names)
        for order, move in gate_orders(site).items() if trained else ():
            yield Variant(f"the gradients' gates as {order}", move=move, names=trained)
        if site.steps > 1:
            yield Variant("dx reversed in time", move=lambda dx: dx[:, :, ::-1], names=[0])

    def edit(self, name: str | int, derivative: Array) -> Array:
        return self.move(derivative)


class GradientOneRow(Tampering, id="gradient-one-sample", stage="backward"):
    """A weight gradient is assigned for each sample, so it keeps one sample's share.

    Fix: Accumulate over the batch with +=, and clear the buffer outside that loop.
    Needs: a batch of two.
    """

    names: list[str]
    row: int

    @classmethod
    def variants(cls, site: Site) -> Variants:
        for which, row in (("last", site.x[0] - 1), ("first", 0)) if site.x[0] > 1 else ():
            for label, names in groups(site.node.gradients).items():
                yield Variant(f"{label} from the {which} sample only", names=names, row=row)

    def forward(self, inputs: list[Array], weights: Weights, mask: Array | None) -> Forward:
        outputs, back = self.inner.forward(inputs, weights, mask)
        kept = (np.arange(len(inputs[0])) == self.row)[:, None, None, None]

        def one_row(dys: list[Array]) -> Derivatives:
            _, partial = back([dy * kept for dy in dys])
            dxs, gradients = back(dys)
            return dxs, gradients | {name: partial[name] for name in self.names}

        return outputs, one_row


class UpdatedTooEarly(Tampering, id="dx-uses-updated-weights", stage="backward"):
    """The weights are updated before dx is computed from them.

    Fix: Finish the layer's backward pass, then update.
    Needs: plain SGD.
    """

    rate: float
    names: list[str]

    @classmethod
    def variants(cls, site: Site) -> Variants:
        optimizer = site.graph.model.optimizer
        names = [n for n in site.node.gradients if n.endswith(("weight", "weight_ih", "filter"))]
        if isinstance(optimizer, SGDSpec) and names and not site.spec.type.startswith("sru"):
            yield Variant(rate=optimizer.learning_rate, names=names)

    def forward(self, inputs: list[Array], weights: Weights, mask: Array | None) -> Forward:
        weights = weights | {name: weights[name].copy() for name in self.names}
        outputs, back = self.inner.forward(inputs, weights, mask)

        def after_update(dys: list[Array]) -> Derivatives:
            _, gradients = back(dys)
            for name in self.names:
                weights[name] -= self.rate * gradients[name]  # in place, as the port does
            return back(dys)[0], gradients

        return outputs, after_update


class ForkOverwritten(Fault, Network, id="fork-derivative-overwritten", stage="backward"):
    """An output with several consumers gets the derivative of only one.

    Fix: Sum the dx of all consumers.
    Needs: a fork.
    """

    fork: str
    kept_share: int

    @classmethod
    def variants(cls, site: Site) -> Variants:
        if any(len(shares) > 1 for shares in site.node.consumers):
            for which, share in (("first", 0), ("last", -1)):
                yield Variant(f"the {which} in node order", fork=site.node.name, kept_share=share)

    def gather(self, node: Node, shares: list[Array]) -> Array:
        return super().gather(node, [shares[self.kept_share]] if node.name == self.fork else shares)


class SharedOverwritten(Fault, Network, id="shared-gradient-overwritten", stage="backward"):
    """A shared weight's gradient holds one user's share only.

    Fix: Clear it once per iteration, and add every user's share.
    Needs: shared weights.
    """

    keeps_first_user: bool

    @classmethod
    def variants(cls, site: Site) -> Variants:
        node = site.node
        users = [other for other in site.graph.nodes if other.gradients is node.gradients]
        if node.stores_weights and node.gradients and len(users) > 1:
            yield Variant("the first user's", keeps_first_user=True)
            yield Variant("the last user's", keeps_first_user=False)

    def accumulate(self, total: Array, part: Array) -> Array:
        return part if self.keeps_first_user else total


class PenaltyHalved(Fault, Network, id="l2-gradient-halved", stage="backward"):
    """The L2 penalty's gradient is l2·w, as if the penalty had a factor of one half.

    Fix: Keras's penalty is l2·Σw², so its gradient is 2·l2·w.
    Needs: an L2 regularizer.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        return when(site.node.penalty)

    def penalty_gradient(self, weight: Array, l1: float, l2: float) -> Array:
        return super().penalty_gradient(weight, l1, l2 / 2)
