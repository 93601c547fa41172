"""The classes and activations of Keras's that a file may name. Any other name is refused."""

from collections.abc import Iterator
from typing import Any

import recorder.translate.model  # noqa: F401  (registers the translations)
from recorder import oracles
from recorder.files.versions import OLD_HARD_SIGMOID
from recorder.framework import KerasLayer, keras
from recorder.translate.context import TRANSLATIONS


def _in_three_ranks(*patterns: str) -> list[str]:
    return [pattern.format(rank) for pattern in patterns for rank in (1, 2, 3)]


MERGES = ("Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum", "Concatenate", "Dot")
# None of these takes a function or a path, and all their weights are made by add_weight.
_COMPUTING = (
    *MERGES,
    *_in_three_ranks("Conv{}D", "Conv{}DTranspose", "ConvLSTM{}D", "SpatialDropout{}D"),
    *_in_three_ranks("MaxPooling{}D", "GlobalMaxPooling{}D", "AdaptiveMaxPooling{}D"),
    *_in_three_ranks("AveragePooling{}D", "GlobalAveragePooling{}D", "AdaptiveAveragePooling{}D"),
    *_in_three_ranks("ZeroPadding{}D", "Cropping{}D", "UpSampling{}D"),
    *("DepthwiseConv1D", "DepthwiseConv2D", "SeparableConv1D", "SeparableConv2D"),
    *("MultiHeadAttention", "GroupQueryAttention", "Attention", "AdditiveAttention"),
    *("GroupNormalization", "UnitNormalization", "RMSNormalization", "Normalization"),
    *("Rescaling", "Resizing", "CenterCrop", "CategoryEncoding", "Discretization"),
    *("StackedRNNCells", "EinsumDense", "PReLU"),
)
TRAINED_CLASSES = {
    kind.__name__: kind for kind in TRANSLATIONS if kind.__module__.startswith("keras.")
}
INFERRED_CLASSES = TRAINED_CLASSES | {
    name: getattr(keras.layers, name) for name in _COMPUTING if hasattr(keras.layers, name)
}
INFERRED_CLASSES["GroupedQueryAttention"] = keras.layers.GroupQueryAttention  # as in an .h5 file

# Not RandomCrop: it crops at inference too, and not in the same way in every version.
AUGMENTATIONS = (
    "RandomBrightness", "RandomColorDegeneration", "RandomColorJitter", "RandomContrast",
    "RandomElasticTransform", "RandomErasing", "RandomFlip", "RandomGaussianBlur",
    "RandomGrayscale", "RandomHeight", "RandomHue", "RandomInvert", "RandomPerspective",
    "RandomPosterization", "RandomRotation", "RandomSaturation", "RandomSharpness", "RandomShear",
    "RandomTranslation", "RandomWidth", "RandomZoom", "RandAugment", "AugMix", "CutMix", "MixUp",
)  # fmt: skip
IDLE_AT_INFERENCE = (*AUGMENTATIONS, "ActivityRegularization")  # whatever their options are

_ACTIVATION_NAMES = (
    "celu", "elu", "exponential", "gelu", "glu", "hard_shrink", "hard_sigmoid", "hard_silu",
    "hard_swish", "hard_tanh", "leaky_relu", "linear", "log_sigmoid", "log_softmax", "mish", "relu",
    "relu6", "selu", "sigmoid", "silu", "soft_shrink", "softmax", "softplus", "softsign",
    "sparse_plus", "sparse_sigmoid", "sparsemax", "squareplus", "swish", "tanh", "tanh_shrink",
)  # fmt: skip
ACTIVATIONS: dict[str, Any] = {
    name: getattr(keras.activations, name)
    for name in _ACTIVATION_NAMES
    if hasattr(keras.activations, name)
} | {OLD_HARD_SIGMOID: oracles.hard_sigmoid_keras2}


def inner_layers(layer: KerasLayer) -> list[KerasLayer]:
    """The layers that a wrapper or a loop holds directly."""
    if isinstance(layer, keras.layers.Bidirectional):
        return [layer.forward_layer, layer.backward_layer]
    if isinstance(layer, keras.layers.StackedRNNCells):
        return list(layer.cells)
    return [getattr(layer, name) for name in ("cell", "layer") if hasattr(layer, name)]


def with_inner_layers(layer: KerasLayer) -> Iterator[KerasLayer]:
    """The layer, and all that are inside it at any depth."""
    yield layer
    for inner in inner_layers(layer):
        yield from with_inner_layers(inner)
