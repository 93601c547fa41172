"""Revealing cases for convolutions over groups of channels, and for padding and cropping."""

from recorder.cases.base import UNITS, case, chain, image_chain, layers
from recorder.framework import keras

L1, L2 = keras.regularizers.L1, keras.regularizers.L2

case("revealing/conv1d_groups", lambda: chain(layers.Conv1D(UNITS, 3, padding="causal", groups=2)))
case(
    "revealing/conv2d_groups",
    lambda: image_chain(layers.Conv2D(UNITS, (2, 3), (2, 1), groups=2)),
)
case(
    "revealing/depthwise_conv1d",
    lambda: chain(layers.DepthwiseConv1D(3, padding="same", depth_multiplier=2, dilation_rate=2)),
)
case(
    "revealing/depthwise_conv2d",
    lambda: image_chain(layers.DepthwiseConv2D((2, 3), 2, "same", depth_multiplier=2)),
)
case(
    "revealing/separable_conv1d",
    lambda: chain(
        layers.SeparableConv1D(
            UNITS,
            4,
            2,
            "same",
            depth_multiplier=2,
            depthwise_regularizer=L2(0.02),
            pointwise_regularizer=L1(0.01),
        )
    ),
)
case(
    "revealing/separable_conv2d",
    lambda: image_chain(
        layers.SeparableConv2D(3, (2, 3), dilation_rate=2, depth_multiplier=2, activation="tanh")
    ),
)
case(
    "revealing/padding_and_cropping1d",
    lambda: chain(layers.ZeroPadding1D((3, 1)), layers.Conv1D(UNITS, 2), layers.Cropping1D((1, 2))),
)
case(
    "revealing/padding_and_cropping2d",
    lambda: image_chain(
        layers.Cropping2D(((1, 2), (3, 0))), layers.ZeroPadding2D(((0, 2), (1, 3)))
    ),
)
