"""Theano convolves where the other backends correlate, so its kernels are reversed on loading."""

import numpy as np

from nntr.errors import require
from recorder.framework import KerasLayer, keras

_PLAIN = (keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)
# Keras's Theano backend reversed these kernels itself, so they mean the same on every backend.
_DEPTHWISE = (
    keras.layers.DepthwiseConv2D,
    keras.layers.SeparableConv1D,
    keras.layers.SeparableConv2D,
)


def flip_kernels(layers: list[KerasLayer], notes: list[str]) -> None:
    for layer in layers:
        if not hasattr(layer, "kernel_size"):
            continue
        require(
            isinstance(layer, _PLAIN + _DEPTHWISE),
            f"{layer.name}: a {type(layer).__name__} from Theano is not implemented",
        )
        centred = all(size % 2 for size in layer.kernel_size) and max(layer.strides) == 1
        require(
            layer.padding != "same" or centred,
            f"{layer.name}: Theano's uneven `same` padding is not implemented",
        )
        if isinstance(layer, _PLAIN):
            layer.kernel.assign(np.flip(layer.kernel.numpy(), tuple(range(layer.rank))))
            notes.append(f"{layer.name}: the kernel is reversed, because Theano saved it.")
