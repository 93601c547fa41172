"""Which mask a layer obeys, and which it hands on. A mask is the steps that make it, by name."""

from nntr.errors import require
from recorder.framework import KerasLayer, keras
from recorder.masks import NOT_PADDING, Padding, SameMask
from recorder.translate.context import Context, translates
from recorder.translate.plan import Value

Mask = tuple[str, ...]


def made_by(c: Context, y: Value, padding_value: float) -> Value:
    """The output of an Embedding or Masking layer, with the mask that it makes."""
    c.mask_makers[y.step] = Padding(c.call.inputs[0], float(padding_value))
    return y._replace(mask=(y.step,))


def obeyed(c: Context, x: Value) -> Mask:
    """The call's argument `mask`, or else the mask that `x` carries."""
    given = c.call.keywords.get("mask")
    if given is None:
        return x.mask
    if given.all_real:
        return ()
    if set(given.paddings) == {c.mask_makers[step] for step in x.mask}:
        return x.mask
    makers = {padding: step for step, padding in reversed(c.mask_makers.items())}
    require(makers.keys() >= set(given.paddings), f"not implemented: {NOT_PADDING}")
    return tuple(makers[padding] for padding in given.paddings)


def handed_on(c: Context, x: Value) -> Mask:
    return x.mask if c.dialect.given_masks_stay_local else obeyed(c, x)


def after_loop(c: Context, layer: KerasLayer, x: Value) -> Mask:
    """The mask of the sequence that a recurrent or TimeDistributed layer returns."""
    mask = handed_on(c, x)
    if mask and c.dialect.loops_drop_masks:
        c.plan.note(f"The mask ends at {layer.name}, as in Keras 3.16.0.")
        return ()
    if mask and not layer.supports_masking:
        c.plan.note(
            "Masks pass through recurrent and TimeDistributed layers, "
            f"though Keras {keras.__version__} drops them there."
        )
    return mask


def obeyed_beside_state(c: Context, layer: KerasLayer, x: Value) -> Mask:
    """Keras 3 gives a recurrent layer that has an initial state no mask but its argument."""
    if not x.mask or "mask" in c.call.keywords:
        return obeyed(c, x)
    if c.dialect.states_hide_masks:
        c.plan.note(f"{layer.name} ignores its input's mask, as Keras 3 does beside a state.")
        return ()
    c.plan.note(
        f"{layer.name} obeys its input's mask, which Keras 3 omits beside an initial state."
    )
    return x.mask


def merged(c: Context, layer: KerasLayer, inputs: list[Value]) -> Mask:
    """A step is real if it is so in any input, and an input without a mask has no padding."""
    masks = [x.mask for x in inputs if x.mask]
    if masks and c.dialect.merges_drop_masks:
        c.plan.note(f"The mask ends at {layer.name}, as in Keras 3.0 to 3.3.")
        return ()
    if masks and c.dialect.intersects_masks:
        paddings = {frozenset(c.mask_makers[step] for step in mask) for mask in masks}
        require(len(paddings) == 1, "merging different masks as Keras 2 did is not implemented")
        return masks[0]
    sources = dict.fromkeys(step for mask in masks for step in mask)
    return tuple(sources) if len(masks) == len(inputs) else ()


@translates(SameMask, options="autocast")
def same_mask(c: Context, layer: KerasLayer, inputs: list[Value]) -> list[Value]:
    [x] = inputs
    require(obeyed(c, x) == x.mask, "the argument mask of a nested model is not implemented")
    return [x]
