"""Batch normalization as Keras 2 had it."""

from collections.abc import Sequence
from typing import Any

from recorder.framework import Tensor, keras, tf
from recorder.oracles.base import registered


@registered
class Keras2BatchNormalization(keras.layers.BatchNormalization):
    """The moving variance takes the batch's variance times n / (n - c), for each correction c.

    TensorFlow's fused kernel has c = 1. It ran on images whose channels lie along one of
    `fused_axes`. With `sample_variance`, the layer itself applies c = 1 + epsilon, at any rank.
    """

    def __init__(
        self, fused_axes: Sequence[int] = (), sample_variance: bool = False, **options: Any
    ) -> None:
        super().__init__(**options)
        self.fused_axes, self.sample_variance = list(fused_axes), sample_variance

    def get_config(self) -> dict[str, Any]:
        own = {"fused_axes": list(self.fused_axes), "sample_variance": self.sample_variance}
        return super().get_config() | own

    def corrections(self, rank: int) -> tuple[float, ...]:
        fused = rank == 4 and self.axis % rank in self.fused_axes
        return (1.0,) * fused + (1.0 + self.epsilon,) * self.sample_variance

    def call(self, inputs: Tensor, training: bool | None = None, mask: Tensor = None) -> Tensor:
        outputs = super().call(inputs, training=training, mask=mask)
        rank = len(inputs.shape)
        if training and self.trainable and self.corrections(rank):
            others = [axis for axis in range(rank) if axis != self.axis % rank]
            _, biased = tf.nn.moments(inputs, others)
            n = tf.cast(tf.size(inputs) // tf.size(biased), biased.dtype)
            corrected = biased
            for correction in self.corrections(rank):
                corrected *= tf.math.divide_no_nan(n, n - correction)
            # Keras 3 has added the biased variance's share already.
            self.moving_variance.assign_add((1 - self.momentum) * (corrected - biased))
        return outputs
