"""Terms of the forward pass that are dropped, doubled or scaled."""

import numpy as np

from nntr.faults.base import SCALE, Site, Tampering, Variant, Variants, groups
from nntr.layers.base import Derivatives, Weights
from nntr.spec.losses import LossSpec
from nntr.trace.base import Array


class Scaled(Tampering):
    """Multiplies `columns` of the weights in `names` by `factor`."""

    names: list[str]
    factor = 0.0
    columns = slice(None)
    differentiated = True  # does the backward pass know of the mistake, as autograd would?

    def weights(self, weights: Weights) -> Weights:
        scaled = {name: weights[name].copy() for name in self.names}
        for weight in scaled.values():
            weight[..., self.columns] *= self.factor
        return weights | scaled

    def derivatives(self, dxs: list[Array], gradients: Weights) -> Derivatives:
        return dxs, self.weights(gradients) if self.differentiated else gradients


def _either_backward(detail: str, **settings: object) -> Variants:
    for differentiated in (True, False):
        yield Variant(detail, None, None, differentiated=differentiated, **settings)


def _second_biases(site: Site) -> list[str]:
    return [n for n in site.biases if n.endswith("bias_hh") and len(site.spec.gates()) == 3]


class GRURecurrentBiasDropped(Scaled, id="gru-recurrent-bias-dropped"):
    """The GRU's second bias is taken as zero.

    Fix: Add bias_hh (row 1 of Keras's bias) to h R.
    Needs: a GRU with two non-zero biases.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        return _either_backward("", names=names) if (names := _second_biases(site)) else []


class BiasDropped(Scaled, id="bias-dropped"):
    """A bias is not added.

    Fix: Add every bias that the layer has.
    Needs: non-zero biases.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        for label, names in groups(site.biases).items():
            if names != _second_biases(site):
                yield from _either_backward(label, names=names)


class BiasAddedTwice(Scaled, id="bias-added-twice"):
    """A bias is added twice.

    Fix: Add it once; when Keras has one bias and your code two, load the second as zeros.
    Needs: non-zero biases.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        for label, names in groups(site.biases).items():
            yield from _either_backward(label, names=names, factor=2.0)


class GateTermDropped(Scaled, id="gate-term-dropped"):
    """One term of one gate's pre-activation is missing.

    Fix: Give every gate its input product, its recurrent product and its bias.
    Needs: a GRU or LSTM with two steps and random biases.
    """

    broad = True

    @classmethod
    def variants(cls, site: Site) -> Variants:
        gates = site.spec.gates()
        for n, gate in enumerate(gates if len(gates) > 1 else ()):
            columns = slice(n * site.spec.unit, (n + 1) * site.spec.unit)
            for name in site.parameters:
                yield Variant(f"{name} in the {gate} gate", names=[name], columns=columns)


class WeightScaled(Scaled, id="term-scaled"):
    """A term of the forward pass is multiplied by a constant.

    Fix: Remove the factor, or load the weight unscaled.
    Needs: any layer with weights.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        for label, names in groups(site.parameters).items():
            for differentiated in (True, False):
                detail = f"the term with {label}, by {{}}"
                yield Variant(detail, SCALE, names=names, differentiated=differentiated)


class OutputScaled(Tampering, id="output-scaled"):
    """The layer's output is multiplied by a constant.

    Fix: Remove the factor; a dropout scale left on is a common source.
    Needs: any layer.
    """

    factor: float
    differentiated: bool

    @classmethod
    def variants(cls, site: Site) -> Variants:
        if not isinstance(site.spec, LossSpec):
            yield from (Variant("by {}", SCALE, differentiated=either) for either in (True, False))

    def outputs(self, outputs: list[Array]) -> list[Array]:
        return [self.factor * outputs[0], *outputs[1:]]

    def dys(self, dys: list[Array]) -> list[Array]:
        return self.outputs(dys) if self.differentiated else dys


class GRUCandidateBiasMerged(Tampering, id="gru-candidate-bias-merged"):
    """The candidate's recurrent bias is added outside the product with the reset gate.

    Fix: Compute r·(h Rg + bias_hh); the candidate's two biases cannot be summed in advance.
    Needs: a GRU that resets after, with non-zero biases.
    """

    names: list[str]

    @classmethod
    def variants(cls, site: Site) -> Variants:
        if (names := _second_biases(site)) and site.spec.reset_after:
            yield Variant(names=names)

    def weights(self, weights: Weights) -> Weights:
        merged = {
            f"{name[:-2]}ih": weights[f"{name[:-2]}ih"] + weights[name] for name in self.names
        }
        return weights | merged | {name: np.zeros_like(weights[name]) for name in self.names}

    def derivatives(self, dxs: list[Array], gradients: Weights) -> Derivatives:
        return dxs, gradients | {name: gradients[f"{name[:-2]}ih"] for name in self.names}


class GatesCoupled(Tampering, id="lstm-gates-coupled"):
    """The input gate is taken as 1 - f, as in the coupled variant of the LSTM.

    Fix: Compute the input gate from its own block of the weights.
    Needs: any LSTM.
    """

    names: list[str]

    @classmethod
    def variants(cls, site: Site) -> Variants:
        if len(site.spec.gates()) == 4:
            yield Variant(names=list(site.parameters))

    def weights(self, weights: Weights) -> Weights:
        blocks = {name: np.split(weights[name], 4, axis=-1) for name in self.names}
        return weights | {n: np.hstack([-f, f, g, o]) for n, (_, f, g, o) in blocks.items()}

    def derivatives(self, dxs: list[Array], gradients: Weights) -> Derivatives:
        blocks = {name: np.split(gradients[name], 4, axis=-1) for name in self.names}
        return dxs, {n: np.hstack([0 * i, f - i, g, o]) for n, (i, f, g, o) in blocks.items()}


class MaskInverted(Tampering, id="stored-mask-inverted"):
    """A dropout or zoneout mask is read with 0 and 1 exchanged.

    Fix: A 1 keeps the new value; a 0 drops it, or for zoneout keeps the old state.
    Needs: dropout or zoneout with a stored mask.
    """

    names: list[str]

    @classmethod
    def variants(cls, site: Site) -> Variants:
        if names := [name for name in site.node.weights if name.endswith("_mask")]:
            yield Variant(names=names)

    def weights(self, weights: Weights) -> Weights:
        return weights | {name: 1 - weights[name] for name in self.names}
