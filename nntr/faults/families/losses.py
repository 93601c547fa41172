"""Mistakes in a loss or in its derivative."""

from collections.abc import Callable
from itertools import combinations
from math import prod

from nntr.faults.base import SCALE, Fault, Fit, Misreading, Site, Tampering, Variant, Variants
from nntr.layers import losses
from nntr.layers.activations import sigmoid, softmax
from nntr.layers.base import Derivatives, Forward, Weights
from nntr.spec.losses import CrossSigmoidSpec, CrossSoftmaxSpec, LossSpec
from nntr.trace.base import Array


class ScaledLoss(Tampering):
    factor: float
    in_value = in_derivative = True

    def outputs(self, outputs: list[Array]) -> list[Array]:
        return [outputs[0] * self.factor, *outputs[1:]] if self.in_value else outputs

    def derivatives(self, dxs: list[Array], gradients: Weights) -> Derivatives:
        return [dxs[0] * self.factor] if self.in_derivative else dxs, gradients


def _placements(how: str, fit: Fit | None = None, **settings: float) -> Variants:
    yield Variant(f"the loss and its derivative {how}", fit, None, **settings)
    yield Variant(f"the loss {how}", fit, None, in_derivative=False, **settings)
    yield Variant(f"its derivative {how}", fit, "backward", in_value=False, **settings)


def _sizes(site: Site) -> dict[int, str]:
    batch, channels, steps, width = site.x
    named = {"batch": batch, "steps": channels * steps, "outputs": width}
    axes = [name for name, size in named.items() if size > 1]
    sets = [chosen for count in (3, 2, 1) for chosen in combinations(axes, count)]
    return {prod(named[name] for name in chosen): " x ".join(chosen) for chosen in sets}


class LossSumNotMean(ScaledLoss, id="loss-sum-not-mean"):
    """The loss or its derivative is summed where it should be averaged.

    Fix: Divide both by the number of elements, or for a softmax by the number of rows.
    Needs: a batch, steps or outputs above one, all three different.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        for size, label in _sizes(site).items() if isinstance(site.spec, LossSpec) else ():
            yield from _placements(f"times {size} ({label})", factor=size)


class LossAveragedTwice(ScaledLoss, id="loss-averaged-twice"):
    """The loss or its derivative is divided by a size once too often.

    Fix: Divide once, in the loss.
    Needs: a batch, steps or outputs above one, all three different.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        for size, label in _sizes(site).items() if isinstance(site.spec, LossSpec) else ():
            yield from _placements(f"divided by {size} ({label})", factor=1 / size)


class LossScaled(ScaledLoss, id="loss-scaled"):
    """The loss or its derivative is multiplied by a constant.

    Fix: Follow docs/layers.md; the derivative of mse is 2(y - t)/size.
    Needs: any loss.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        return _placements("times {}", SCALE) if isinstance(site.spec, LossSpec) else []


class MaskedLossDenominator(Misreading, id="masked-loss-denominator"):
    """The masked loss is divided by all the steps instead of the real ones, or the reverse.

    Fix: Divide by the number of steps that are not padding, unless mean_over_padding is set.
    Needs: a masked sequence output.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        if isinstance(site.spec, LossSpec) and site.node.masks:
            yield Variant(mean_over_padding=not site.spec.mean_over_padding)


class ProbabilitiesForLogits(Tampering, id="probabilities-for-logits"):
    """The output is given after the final activation, where the golden holds the logits.

    Fix: Give the logits, or give these values as the loss's `probabilities`.
    Needs: a cross-entropy on logits.
    """

    function: Callable[[Array], Array]

    @classmethod
    def variants(cls, site: Site) -> Variants:
        for loss in site.graph.losses:
            if loss.inputs[0] == site.node.outputs[0] and isinstance(
                loss.spec, CrossSigmoidSpec | CrossSoftmaxSpec
            ):
                function = sigmoid if isinstance(loss.spec, CrossSigmoidSpec) else softmax
                yield Variant(f"they belong in {loss.outputs[1]}", function=function)

    def outputs(self, outputs: list[Array]) -> list[Array]:
        return [self.function(outputs[0]), *outputs[1:]]


class FoldedSlopeApplied(Fault, losses.OnLogits, id="loss-slope-applied-twice", stage="backward"):
    """The cross-entropy's derivative p - t is multiplied by the final activation's slope again.

    Fix: p - t is the derivative by the logits already.
    Needs: a cross-entropy on logits.
    """

    def forward(self, inputs: list[Array], weights: Weights, mask: Array | None) -> Forward:
        [loss, p], back = super().forward(inputs, weights, mask)
        return [loss, p], lambda dys: ([back(dys)[0][0] * p * (1 - p)], {})
