"""nntrainer's cells with the bias layouts that Keras lacks, and its bidirectional last output."""

from typing import Any

from recorder.framework import Tensor, keras, tf
from recorder.oracles.base import Oracle, registered

_GATES = {"rnn": 1, "gru": 3, "lstm": 4}


@registered
class NntrainerCell(Oracle):
    """An `rnn`, `gru` or `lstm` cell with one or two biases, and either reset placement."""

    def __init__(
        self,
        kind: str,
        units: int,
        integrate_bias: bool = False,
        reset_after: bool = True,
        **base: Any,
    ) -> None:
        biases = {"integrate_bias": integrate_bias, "reset_after": reset_after}
        super().__init__({"kind": kind, "units": units, **biases}, **base)
        self.output_size = units
        self.state_size = [units, units] if kind == "lstm" else units

    def build(self, input_shape: Any) -> None:
        columns = _GATES[self.kind] * self.units
        self.kernel = self.parameter("kernel", input_shape[-1], columns)
        self.recurrent_kernel = self.parameter("recurrent_kernel", self.units, columns)
        # Two biases are the rows of one variable, as in Keras's GRU.
        self.bias = self.parameter("bias", *[] if self.integrate_bias else [2], columns)

    def call(self, inputs: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        def recurrent(h: Tensor) -> Tensor:
            product = tf.matmul(h, self.recurrent_kernel)
            return product if self.integrate_bias else product + self.bias[1]

        bias = self.bias if self.integrate_bias else self.bias[0]
        h, driven = states[0], tf.matmul(inputs, self.kernel) + bias
        if self.kind == "rnn":
            h = tf.tanh(driven + recurrent(h))
            return h, [h]
        if self.kind == "lstm":
            i, f, g, o = tf.split(driven + recurrent(h), 4, axis=1)
            c = tf.sigmoid(f) * states[1] + tf.sigmoid(i) * tf.tanh(g)
            h = tf.sigmoid(o) * tf.tanh(c)
            return h, [h, c]
        (xz, xr, xg), (hz, hr, hg) = tf.split(driven, 3, 1), tf.split(recurrent(h), 3, 1)
        z, r = tf.sigmoid(xz + hz), tf.sigmoid(xr + hr)
        reset = r * hg if self.reset_after else tf.split(recurrent(r * h), 3, 1)[2]
        h = z * h + (1 - z) * tf.tanh(xg + reset)
        return h, [h]


@registered
class TimestepGRUCell(Oracle):
    """grucell's timestep form. Call it with no state at step 0, then with its last output."""

    def __init__(self, units: int, steps: int, **base: Any) -> None:
        super().__init__({"units": units, "steps": steps}, **base)
        self.cell = NntrainerCell("gru", units, integrate_bias=True)

    def build(self, input_shape: Any) -> None:
        self.cell.build(input_shape)

    def call(self, inputs: Tensor, states: list[Tensor] | None = None) -> Tensor:
        return self.cell(inputs, states or [tf.zeros((tf.shape(inputs)[0], self.units))])[0]


@registered
class LastRowBidirectional(keras.layers.Bidirectional):
    """nntrainer's last output: the last row of the wrapped layer's sequence output."""

    def call(self, sequences: Tensor, initial_state: Any = None, mask: Tensor = None) -> Tensor:
        return super().call(sequences, initial_state, mask)[:, -1]

    def compute_output_shape(self, sequences_shape: Any, initial_state_shape: Any = None) -> Any:
        batch, _, width = super().compute_output_shape(sequences_shape)
        return batch, width

    def compute_mask(self, inputs: Tensor, mask: Tensor) -> None:
        return None
