"""Mistakes in the update, with the gradients right."""

import math

import numpy as np

from nntr.faults.base import Fault, Fit, Misreading, Site, Variant, Variants, groups, when
from nntr.spec import model
from nntr.trace.base import Array, Frame
from nntr.train.optimizers import SGD, Adam, Optimizer


class AdamEpsilonPlacement(Fault, Adam, id="adam-epsilon-placement", stage="update"):
    """Adam adds epsilon in another place.

    Fix: Keras adds it to √v before the bias correction; PyTorch and torch_ref, after.
    Needs: Adam, with gradients small enough for epsilon to count.
    """

    placement: str

    @classmethod
    def variants(cls, site: Site) -> Variants:
        other = "√v + ε" if site.spec.torch_ref else "√(corrected v) + ε"
        for placement in (other, "√(v + ε)", "√(corrected v + ε)", "max(√v, ε)"):
            yield Variant(placement, placement=placement)

    def denominator(self, v: Array, correction: float) -> Array:
        epsilon, root = self.spec.epsilon, math.sqrt(correction)
        match self.placement:
            case "√v + ε":
                return (np.sqrt(v) + epsilon) / root
            case "√(corrected v) + ε":
                return np.sqrt(v) / root + epsilon
            case "√(v + ε)":
                return np.sqrt(v + epsilon) / root
            case "√(corrected v + ε)":
                return np.sqrt(v / correction + epsilon)
        return np.maximum(np.sqrt(v), epsilon) / root


class AdamCorrectionFrozen(Fault, Adam, id="adam-bias-correction-frozen", stage="update"):
    """Adam's bias correction always takes the step count as 1.

    Fix: Raise the betas to the number of updates so far.
    Needs: Adam and two iterations.
    """

    def corrections(self) -> tuple[float, float]:
        return 1 - self.spec.beta1, 1 - self.spec.beta2


class AdamCorrectionWrong(Fault, Adam, id="adam-bias-correction-wrong", stage="update"):
    """Adam's bias correction is missing, or counts the steps wrongly.

    Fix: Scale the step by √(1 - β2^s)/(1 - β1^s), with s counting from 1.
    Needs: Adam.
    """

    missing = (False, False)
    count_offset = 0
    second_power = 1

    @classmethod
    def variants(cls, site: Site) -> Variants:
        yield Variant("there is none", missing=(True, True))
        yield Variant("the first moment has none", missing=(True, False))
        yield Variant("the second moment has none", missing=(False, True))
        yield Variant("the count starts at 2", count_offset=1)
        yield Variant("the second lacks its square root", second_power=2)

    def corrections(self) -> tuple[float, float]:
        first, second = (
            1.0 if missing else 1 - beta ** (self.count + self.count_offset)
            for beta, missing in zip((self.spec.beta1, self.spec.beta2), self.missing)
        )
        return first, second**self.second_power


class RMSpropEpsilon(Misreading, id="rmsprop-epsilon-outside", stage="update"):
    """RMSprop adds epsilon on the other side of the square root.

    Fix: Keras 3 divides by √(v + ε); PyTorch and Keras before 2.11, by √v + ε.
    Needs: RMSprop, with gradients small enough for epsilon to count.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        if isinstance(site.spec, model.RMSpropSpec):
            outside = not site.spec.epsilon_outside
            yield Variant("outside" if outside else "inside", epsilon_outside=outside)


class StepScaled(Fault, Optimizer):
    scaled_keys: list[str]
    step_factor = 0.0

    def steps(self, weights: Frame, gradients: Frame) -> Frame:
        steps = super().steps(weights, gradients)
        return steps | {key: self.step_factor * steps[key] for key in self.scaled_keys}


def _weight_sets(site: Site) -> dict[str, list[str]]:
    """Weights by name across the layers, and then by layer."""
    slots, trained = site.graph.slots, list(site.graph.trained)
    sets = {
        label: [key for key in trained if slots[key].tensor in names]
        for label, names in groups(dict.fromkeys(slots[key].tensor for key in trained)).items()
    }
    for layer in dict.fromkeys(slots[key].layer for key in trained):
        sets[f"the weights of {layer}"] = [key for key in trained if slots[key].layer == layer]
    distinct = {tuple(keys): label for label, keys in reversed(sets.items())}
    return {label: list(keys) for keys, label in reversed(distinct.items())}


def _single_biases(site: Site) -> list[str]:
    return [key for key in site.graph.trained if key.endswith("bias_h")]


class SplitBiasDoubleUpdate(StepScaled, id="split-bias-double-update", stage="update"):
    """The one bias is kept as two that are both trained, so their sum moves twice as far.

    Fix: Train one of the two, and hold the other at zero.
    Needs: a recurrent layer with one bias.
    """

    step_factor = 2.0

    @classmethod
    def variants(cls, site: Site) -> Variants:
        keys = _single_biases(site)
        if keys:
            yield Variant(scaled_keys=keys)
        if len(keys) > 1:
            yield from (Variant(key, scaled_keys=[key]) for key in keys)


class WeightNotUpdated(StepScaled, id="weight-not-updated", stage="update"):
    """Some weights are never updated.

    Fix: Hand every trainable weight to the optimizer, and dump the weights after the update.
    Needs: any trained layer.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        return (Variant(label, scaled_keys=keys) for label, keys in _weight_sets(site).items())


class UpdateScaled(StepScaled, id="update-scaled", stage="update"):
    """The update is multiplied by a constant.

    Fix: Use the INI's learning_rate, once, on the summed gradient.
    Needs: any trained layer.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        for label, keys in _weight_sets(site).items():
            yield Variant(f"{label}, by {{}}", Fit("step_factor", 1.0, 0.75), scaled_keys=keys)


class DecayNotDecoupled(Fault, Optimizer, id="adamw-decay-not-decoupled", stage="update"):
    """The decoupled weight decay is missing, or is added to the gradient.

    Fix: Subtract rate·decay·w from the weight, apart from the optimizer's step.
    Needs: AdamW with a decay above zero.
    """

    coupled: bool

    @classmethod
    def variants(cls, site: Site) -> Variants:
        if site.spec.decoupled_weight_decay:
            yield Variant("it is added to the gradient", coupled=True)
            yield Variant("it is missing", coupled=False)

    def decayed_step(self, key: str, weight: Array, gradient: Array, rate: float) -> Array:
        decay = self.spec.decoupled_weight_decay * self.coupled
        return self.step(key, gradient + decay * weight, rate)


class ConstantWrong(Misreading, id="optimizer-constant-wrong", stage="update"):
    """The optimizer has another epsilon, momentum or decay than the model's.

    Fix: Take it from the INI; Keras's epsilon is 1e-7 and its rho 0.9, PyTorch's 1e-8 and 0.99.
    Needs: an optimizer with that constant, and two iterations.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        for key in ("beta1", "beta2", "rho", "momentum"):
            if value := getattr(site.spec, key, 0):
                yield Variant(f"{key} is {{}}", Fit(key, value, 1 - 2 * (1 - value) / 3))
        if epsilon := getattr(site.spec, "epsilon", 0):
            for other in (1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3):
                if not math.isclose(other, epsilon):
                    yield Variant(f"epsilon is {other:g}", epsilon=other)
            yield Variant("epsilon is {}", Fit("epsilon", epsilon, 3 * epsilon))


class OptionIgnored(Misreading, id="optimizer-option-ignored", stage="update"):
    """An option of the optimizer has no effect.

    Fix: Implement it as docs/layers.md defines it.
    Needs: momentum, clipping or a rate schedule.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        options = ("momentum", "nesterov", "amsgrad", "staircase", "inverse_time_decay")
        for key in (*options, "clipnorm", "global_clipnorm", "clipvalue"):
            if getattr(site.spec, key, 0):
                yield Variant(key, None, None, **{key: 0})
        if site.spec.decay_steps:
            yield Variant("decay_rate", decay_rate=1.0)


class ClippingScope(Misreading, id="clipping-scope", stage="update"):
    """Gradients are clipped by each one's norm instead of the norm of all, or the reverse.

    Fix: clipnorm is per weight; global_clipnorm takes one norm over all weights.
    Needs: clipping by norm that bites.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        spec = site.spec
        if spec.clipnorm or spec.global_clipnorm:
            yield Variant(clipnorm=spec.global_clipnorm, global_clipnorm=spec.clipnorm)


class MomentsForgotten(Fault, Optimizer, id="optimizer-state-lost", stage="update"):
    """The optimizer's moments start from zero at every update.

    Fix: Keep them between iterations.
    Needs: Adam or RMSprop, and two iterations.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        return when(not isinstance(site.spec, model.SGDSpec))

    def moment(self, name: str, key: str, keep: float, new: Array) -> Array:
        return new


class MomentumDampened(Fault, SGD, id="momentum-dampened", stage="update"):
    """The velocity is a moving average, so each gradient enters it times 1 - momentum.

    Fix: Compute v = momentum·v - rate·g.
    Needs: SGD with momentum.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        return when(site.spec.momentum)

    def moment(self, name: str, key: str, keep: float, new: Array) -> Array:
        return super().moment(name, key, keep, (1 - keep) * new)


class ScheduleOffByOne(Fault, Optimizer, id="schedule-off-by-one", stage="update"):
    """The rate schedule counts from 1, so the first update is already decayed.

    Fix: Give the schedule the number of updates done before this one.
    Needs: a rate schedule.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        return when(site.spec.decay_steps or site.spec.inverse_time_decay)

    def rate(self) -> float:
        self.count += 1
        rate = super().rate()
        self.count -= 1
        return rate
