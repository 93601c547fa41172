"""Activations that Keras 3 has no name for."""

from recorder.framework import Tensor, keras, tf
from recorder.oracles.base import registered


@registered
def hard_sigmoid_keras2(x: Tensor) -> Tensor:
    return tf.clip_by_value(0.2 * x + 0.5, 0.0, 1.0)


@registered
def leaky_relu(x: Tensor) -> Tensor:
    """With nntrainer's slope."""
    return keras.activations.leaky_relu(x, negative_slope=0.01)


@registered
def tanh_gelu(x: Tensor) -> Tensor:
    return keras.activations.gelu(x, approximate=True)


@registered
def sigmoid_gelu(x: Tensor) -> Tensor:
    return x * tf.sigmoid(1.702 * x)
