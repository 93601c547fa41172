"""GRUBlockCell, computed by TensorFlow's own two ops."""

from typing import Any

from recorder.framework import Tensor, tf
from recorder.oracles.base import Oracle, registered


@tf.custom_gradient
def _block_cell(*tensors: Tensor) -> Any:
    """The last two inputs are idle: their gradients carry out the backward op's other outputs."""
    given = dict(zip(("x", "h_prev", "w_ru", "w_c", "b_ru", "b_c"), tensors))
    r, u, c, h = tf.raw_ops.GRUBlockCell(**given)

    def gradient(*incoming: Tensor) -> list[Tensor]:
        d_x, d_h, d_c, d_ru = tf.raw_ops.GRUBlockCellGrad(**given, r=r, u=u, c=c, d_h=incoming[3])
        # The op leaves the weights' gradients to its caller, and documents these products.
        x, h_prev = tensors[:2]
        d_w_ru = tf.matmul(tf.concat([x, h_prev], 1), d_ru, transpose_a=True)
        d_w_c = tf.matmul(tf.concat([x, r * h_prev], 1), d_c, transpose_a=True)
        return [d_x, d_h, d_w_ru, d_w_c, tf.reduce_sum(d_ru, 0), tf.reduce_sum(d_c, 0), d_c, d_ru]

    return (r, u, c, h), gradient


@registered
class GRUBlockCell(Oracle):
    """Call it with x and h_prev; it returns r, u, c and h."""

    def __init__(self, units: int, **base: Any) -> None:
        super().__init__({"units": units}, **base)

    def build(self, input_shape: Any) -> None:
        rows, units = input_shape[-1] + self.units, self.units
        self.w_ru = self.parameter("w_ru", rows, 2 * units)
        self.w_c = self.parameter("w_c", rows, units)
        self.b_ru = self.parameter("b_ru", 2 * units)
        self.b_c = self.parameter("b_c", units)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return [(input_shape[0], self.units)] * 4

    def call(self, inputs: Tensor, state: Tensor, probes: list[Tensor] | None = None) -> Any:
        probes = probes or [tf.zeros_like(state), tf.tile(tf.zeros_like(state), (1, 2))]
        return list(_block_cell(inputs, state, *map(tf.convert_to_tensor, self.weights), *probes))
