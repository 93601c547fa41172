"""The Simple Recurrent Unit (Lei and Zhang, 2017), in Deeplearning4j's three layouts."""

from typing import NamedTuple

import numpy as np

from nntr.layers.activations import sigmoid
from nntr.layers.base import Derivatives, Forward, Layer, Weights
from nntr.layers.scan import Scan, Scratch, State
from nntr.spec.recurrent import SRUSpec
from nntr.trace.base import Array


class MemoryLocal(NamedTuple):
    carry: Array  # ∂c'/∂c


class Memory(Scan[MemoryLocal]):
    """c' = f·c + (1 - f)·u, the only part of an SRU that depends on the step before."""

    def __init__(self, u: Array, f: Array) -> None:
        super().__init__(u.shape, u.dtype, [], Scratch())
        self.f, self.inflow, self.dc = f, (1 - f) * u, np.empty_like(u)

    def step(self, t: int) -> None:
        self.new[0][t] = self.f[t] * self.old[0][t] + self.inflow[t]

    def local_derivatives(self, span: slice) -> MemoryLocal:
        return MemoryLocal(carry=self.f[span])

    def step_back(self, t: int, d_new: State, local: MemoryLocal) -> State:
        self.dc[t] = d_new[0]
        return [d_new[0] * local.carry]


class SRU(Layer[SRUSpec]):
    """h = r·n·tanh(c) + (1 - r)·x. The mask scales x, and in `sru_bi` it is also n."""

    def forward(self, inputs: list[Array], weights: Weights, mask: Array | None) -> Forward:
        spec = self.spec
        axes = (1, 0, 2) if spec.time_axis() == 2 else (2, 0, 1)  # to (time, batch, width)
        restore = np.argsort(axes)
        m = weights.get("dropout_mask", 1.0)
        n = m if spec.bidirectional else 1.0
        x = inputs[0][:, 0].transpose(axes) * m
        width = x.shape[2]
        # Where each entry of M, (width, [u, f, r]), sits in the stored weight.
        place: Array = np.arange(3 * width * width).reshape(weights["weight"].shape)
        if spec.bidirectional:
            place = place.reshape(width, width, 3).swapaxes(1, 2).reshape(width, -1)
        elif spec.time_axis() == 3:
            place = place.T
        M = weights["weight"].ravel()[place]

        def turn(sequence: Array) -> Array:
            """Between input order and processing order: the upper channels run backwards."""
            if not spec.bidirectional:
                return sequence
            return np.concatenate([sequence[..., : width // 2], sequence[::-1, :, width // 2 :]], 2)

        u, af, ar = np.split(x @ M, 3, axis=2)
        f, r = sigmoid(af + weights["bias"][:width]), sigmoid(ar + weights["bias"][width:])
        memory = Memory(turn(u), turn(f))
        memory.forward([c0[:, 0, 0] for c0 in inputs[1:]])
        c = turn(memory.states[0])
        k = np.tanh(c)

        def back(dys: list[Array]) -> Derivatives:
            dh, dc = (dy[:, 0].transpose(axes) for dy in dys)
            [dc0] = memory.backward(turn(dc + dh * r * n * (1 - k * k)), None)
            e, old = turn(memory.dc), turn(memory.old[0])
            daf, dar = e * (old - u) * f * (1 - f), dh * (n * k - x) * r * (1 - r)
            da = np.concatenate([e * (1 - f), daf, dar], axis=2)
            dx = m * (da @ M.T + dh * (1 - r))
            d_weight = np.empty(place.size, x.dtype)
            d_weight[place] = np.tensordot(x, da, ((0, 1), (0, 1)))
            gradients = {
                "weight": d_weight.reshape(weights["weight"].shape),
                "bias": da[..., width:].sum(axis=(0, 1)),
            }
            return [dx.transpose(restore)[:, None], dc0[:, None, None]][: len(inputs)], gradients

        return [y.transpose(restore)[:, None] for y in (r * n * k + (1 - r) * x, c)], back
