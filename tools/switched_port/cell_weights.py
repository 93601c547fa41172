"""Loading the weights of an RNN, GRU or LSTM cell."""

from typing import NamedTuple

import torch

from tools.switched_port.base import Bug, Tensor


class CellWeights(NamedTuple):
    """Named as in docs/layers.md. A bias that the layer lacks is zero."""

    W: Tensor
    R: Tensor
    bi: Tensor
    bh: Tensor


def _reordered(weight: Tensor, order: tuple[int, ...]) -> Tensor:
    blocks = weight.chunk(len(order), -1)
    return torch.cat([blocks[n] for n in order], -1)


def load(kind: str, stored: dict[str, Tensor], prefix: str, bug: Bug) -> CellWeights:
    W, R = stored[f"{prefix}weight_ih"], stored[f"{prefix}weight_hh"]
    units, columns = R.shape
    gates, zeros = columns // units, R.new_zeros(columns)
    bi = stored.get(f"{prefix}bias_h", stored.get(f"{prefix}bias_ih", zeros))
    bh = stored.get(f"{prefix}bias_hh", zeros)

    match bug.id, kind:
        case "gru-gate-order-rz", "gru":
            W, R, bi, bh = (_reordered(weight, (1, 0, 2)) for weight in (W, R, bi, bh))
        case "gru-gate-order", "gru":
            W, R, bi, bh = (_reordered(weight, (2, 0, 1)) for weight in (W, R, bi, bh))
        case "lstm-gate-order", "lstm":
            W, R, bi, bh = (_reordered(weight, (0, 1, 3, 2)) for weight in (W, R, bi, bh))
        case "gate-order-partial", "gru" | "lstm":
            bi, bh = (_reordered(bias, (1, 0, *range(2, gates))) for bias in (bi, bh))
        case "gru-hh-blocks-contiguous", "gru":
            parts = R.flatten().split(2 * units * units)
            R = torch.cat([part.reshape(units, -1) for part in parts], 1)
        case "gate-blocks-contiguous", _:
            W, R = (torch.cat(matrix.reshape(gates, -1, units).unbind(), 1) for matrix in (W, R))
        case "recurrent-blocks-transposed", _:
            R = torch.cat([block.T for block in R.chunk(gates, 1)], 1)
        case "kernel-reshaped-not-transposed", _:
            W = W.reshape(columns, -1).T
        case "weights-exchanged", "gru":
            bi, bh = bh, bi
        case "gru-recurrent-bias-dropped", "gru":
            bh = zeros
        case "gru-candidate-bias-merged", "gru":
            bi, bh = bi + bh, zeros
        case "bias-dropped", _:
            bi = bh = zeros
        case "bias-added-twice", _:
            bi = bi + bi
        case "term-scaled", _:
            R = R * bug.factor
        case "gate-term-dropped", "gru" | "lstm":
            R = torch.cat([torch.zeros_like(R[:, :units]), R[:, units:]], 1)
    return CellWeights(W, R, bi, bh)
