"""Make a rebuilt model, when Keras itself runs it, treat masks as the saving Keras did.

A translation reads these rules from the `Dialect`. Here they are set on the layers themselves,
which keep their stock classes, so that a layer can be both translated and run.
"""

import inspect
from functools import partial, reduce
from typing import Any

from nntr.errors import require
from recorder.files.graph import nodes_behind
from recorder.files.stock import AUGMENTATIONS, MERGES, with_inner_layers
from recorder.framework import KerasLayer, Tensor, keras, tf
from recorder.keras_private import mask_of
from recorder.masks import SameMask
from recorder.translate.context import TRANSLATIONS, Dialect

_LOOPS = (keras.layers.RNN, keras.layers.Bidirectional)
# With a mask, these compute other values or hand on another mask in Keras 2 than in Keras 3.
_OTHERWISE_IN_KERAS_2 = (
    "MultiHeadAttention", "Softmax", "GroupNormalization", "Multiply", "Maximum", "Minimum",
)  # fmt: skip
_ENDED_MASKS_IN_KERAS_2 = ("Normalization", "Rescaling")  # Keras 3 hands the mask on


class MaskRules:
    def __init__(self, dialect: Dialect, keras_2: bool) -> None:
        self._dialect, self._keras_2 = dialect, keras_2

    def apply(
        self, kind: str, layer: KerasLayer, tensors: list[Tensor], keywords: dict[str, Any]
    ) -> dict[str, Any]:
        """Prepare the layer for this call. Returns the keywords to call it with."""
        if kind == "TimeDistributed" and self._keras_2:
            require(
                not _makes_mask(layer.layer),
                "a mask out of TimeDistributed, as Keras 2 made it, is not implemented",
            )
        if "attention_mask" in keywords and self._keras_2:
            # A query that may attend to nothing takes the mean in Keras 2. Here it would get zero.
            query = tensors[0]
            require(
                len(query.shape) == 3 and not keywords.get("return_attention_scores"),
                "Keras 2's attention_mask, with scores returned or past rank 3, is not implemented",
            )
        given = [x for x in keras.tree.flatten(keywords) if isinstance(x, keras.KerasTensor)]
        if "mask" not in keywords and all(mask_of(x) is None for x in tensors + given):
            return keywords
        require(kind not in AUGMENTATIONS, f"a mask into {kind} is not implemented")
        if isinstance(layer, (*_LOOPS, keras.layers.TimeDistributed)):
            layer.supports_masking = not self._dialect.loops_drop_masks
        if kind in MERGES and self._dialect.merges_drop_masks:
            require(
                kind not in _OTHERWISE_IN_KERAS_2,
                f"a mask into {kind}, as Keras 3.0 to 3.3 treated it, is not implemented",
            )
            layer.supports_masking = False
        if "mask" in keywords and self._dialect.given_masks_stay_local:
            layer.compute_mask = partial(_from_own_mask, layer)
        return self._as_keras_2(kind, layer, tensors, keywords) if self._keras_2 else keywords

    def _as_keras_2(
        self, kind: str, layer: KerasLayer, tensors: list[Tensor], keywords: dict[str, Any]
    ) -> dict[str, Any]:
        refusal = f"a mask into {kind}, as Keras 2 treated it, is not implemented"
        require(kind not in (*_OTHERWISE_IN_KERAS_2, "Identity"), refusal)
        x = tensors[0]
        if kind == "Concatenate":
            require(layer.axis in (-1, len(x.shape) - 1), refusal)
        if kind in MERGES and kind != "Dot":
            layer.compute_mask = _intersection
        if kind == "TimeDistributed":
            require(not any(map(_reads_mask, _wrapped_leaves(layer.layer))), refusal)
        if isinstance(layer, _LOOPS) and mask_of(x) is not None:
            # Beside an initial state, Keras 3 passes no mask by itself.
            has_state = tensors[1:] or "initial_state" in keywords
            return {"mask": mask_of(x)} | keywords if has_state else keywords
        return keywords


def require_no_ended_mask(outputs: list[Tensor]) -> None:
    """Of a model from Keras 2, in either kind of golden.

    This goes by the graph, because the installed Keras may lose a mask on the way to the layer.
    """
    for node in nodes_behind(outputs):
        kind = type(node.operation).__name__
        if kind in _ENDED_MASKS_IN_KERAS_2:
            earlier = nodes_behind(keras.tree.flatten(node.args))
            require(
                len(node.outputs[0].shape) < 3
                or not any(_makes_mask(each.operation) for each in earlier),
                f"{node.operation.name}: a mask before {kind}, as Keras 2 treated it, "
                "is not implemented",
            )


class AttachedMask(SameMask):
    """When it is run, it hands on the mask that it is given, as the nested model did."""

    def call(self, inputs: Tensor, mask: Tensor = None) -> Tensor:
        return tf.identity(inputs)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor) -> Tensor:
        return previous_mask


TRANSLATIONS[AttachedMask] = TRANSLATIONS[SameMask]


def _from_own_mask(layer: KerasLayer, inputs: Any, given: Any) -> Any:
    return type(layer).compute_mask(layer, inputs, keras.tree.map_structure(mask_of, inputs))


def _intersection(inputs: list[Tensor], masks: list[Tensor] | None = None) -> Tensor:
    present = [mask for mask in masks or () if mask is not None]
    return reduce(keras.ops.logical_and, present) if present else None


def _wrapped_leaves(layer: KerasLayer) -> list[KerasLayer]:
    if isinstance(layer, keras.Model):
        return [leaf for inner in layer.layers for leaf in _wrapped_leaves(inner)]
    return list(with_inner_layers(layer))


def _makes_mask(layer: KerasLayer) -> bool:
    if isinstance(layer, keras.Model):
        return mask_of(layer.outputs[0]) is not None
    return isinstance(layer, keras.layers.Masking) or getattr(layer, "mask_zero", False)


def _reads_mask(layer: KerasLayer) -> bool:
    """Batch normalization reads one only in training."""
    takes_one = any("mask" in name for name in inspect.signature(layer.call).parameters)
    return takes_one and not isinstance(layer, keras.layers.BatchNormalization)
