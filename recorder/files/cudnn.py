"""The weights of Keras 2's CuDNNLSTM and CuDNNGRU, in the layout of the plain layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from nntr.trace.base import Array
from recorder.framework import KerasLayer, keras

Conversion = Callable[[Array], Array]


def is_cudnn_bias(cell: KerasLayer, stored_shape: tuple[int, ...]) -> bool:
    """cuDNN keeps two biases in one flat array. Keras 2 too tells its layout by that alone."""
    return bool(_gates(cell) and stored_shape == (2 * _gates(cell) * cell.units,))


def conversions(cell: KerasLayer) -> list[tuple[Any, Conversion]]:
    """Each variable of the cell, and how its value comes from the stored array."""
    kernel = partial(_kernel, gates=_gates(cell))
    two_biases = isinstance(cell, keras.layers.GRUCell)
    return [
        (cell.kernel, kernel),
        (cell.recurrent_kernel, kernel),
        (cell.bias, lambda both: both.reshape(2, -1) if two_biases else both.reshape(2, -1).sum(0)),
    ]


def _gates(cell: KerasLayer) -> int:
    """Zero for a layer that cuDNN has no form of."""
    if isinstance(cell, keras.layers.LSTMCell):
        return 4
    return 3 if isinstance(cell, keras.layers.GRUCell) and cell.reset_after else 0


def _kernel(stored: Array, gates: int) -> Array:
    """Each gate's block has Keras's shape, but its values run in the order (units, rows)."""
    rows = len(stored)
    return np.hstack([block.reshape(-1, rows).T for block in np.hsplit(stored, gates)])
