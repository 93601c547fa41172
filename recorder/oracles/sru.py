"""The Simple Recurrent Unit, with Deeplearning4j's weight layouts."""

from typing import Any

from recorder.framework import Tensor, tf
from recorder.oracles.base import Oracle, registered


def _step(x: Tensor, c: Tensor, projected: list[Tensor], bias: Tensor, gain: Tensor) -> Any:
    (u, forget, reset), (forget_bias, reset_bias) = projected, tf.split(bias, 2)
    f, r = tf.sigmoid(forget + forget_bias), tf.sigmoid(reset + reset_bias)
    c = f * (c - u) + u
    return r * (gain * tf.tanh(c) - x) + x, c


@registered
class SRUCell(Oracle):
    """`sruCell`. Call it with x and c; it returns h and the new c."""

    def __init__(self, **base: Any) -> None:
        super().__init__({}, **base)

    def build(self, input_shape: Any) -> None:
        self.kernel = self.parameter("kernel", input_shape[-1], 3 * input_shape[-1])
        self.bias = self.parameter("bias", 2 * input_shape[-1])

    def call(self, inputs: Tensor, state: Tensor) -> Any:
        return _step(inputs, state, tf.split(tf.matmul(inputs, self.kernel), 3, 1), self.bias, 1.0)


@registered
class SRU(Oracle):
    """`sru` or `sru_bi` over (batch, time, width), from an optional c0. It returns h and c."""

    def __init__(self, bidirectional: bool = False, masked: bool = False, **base: Any) -> None:
        super().__init__({"bidirectional": bidirectional, "masked": masked}, **base)

    def build(self, input_shape: Any) -> None:
        batch, _, width = input_shape
        shape = (width, 3 * width) if self.bidirectional else (3 * width, width)
        self.kernel = self.parameter("kernel", *shape)
        self.bias = self.parameter("bias", 2 * width)
        self.masks = [self.stored_mask("mask", batch, width)] if self.masked else []

    def call(self, inputs: Tensor, state: Tensor = None) -> Any:
        mask = tf.convert_to_tensor(self.masks[0]) if self.masked else 1.0
        steps = [x * mask for x in tf.unstack(inputs, axis=1)]
        c0 = tf.zeros_like(steps[0]) if state is None else state
        if not self.bidirectional:
            return self._run(steps, c0, 1.0)
        rising, falling = self._run(steps, c0, mask), self._run(steps[::-1], c0, mask)
        half = inputs.shape[2] // 2
        return [tf.concat([a[..., :half], b[:, ::-1, half:]], 2) for a, b in zip(rising, falling)]

    def _run(self, steps: list[Tensor], c: Tensor, gain: Tensor) -> list[Tensor]:
        outputs = []
        for x in steps:
            both = tf.matmul(x, self.kernel, transpose_b=not self.bidirectional)
            interleaved = [both[:, gate::3] for gate in range(3)]
            projected = interleaved if self.bidirectional else tf.split(both, 3, 1)
            h, c = _step(x, c, projected, self.bias, gain)
            outputs.append((h, c))
        return [tf.stack(sequence, axis=1) for sequence in zip(*outputs)]
