"""A layer of your own in place of ours.

nntr verify goldens/revealing/rnn.info --impl examples/python/my_layers.py:LAYERS
"""

from typing import Any

import numpy as np


class ElmanRNN:
    """h = tanh(x W + h R + b), for an `rnn` with one bias that returns its sequence."""

    def __init__(self, spec: Any) -> None:
        self.units = spec.unit

    def forward(self, inputs: list[Any], weights: dict[str, Any], mask: Any) -> tuple[Any, Any]:
        x, w, r = inputs[0][:, 0], weights["weight_ih"], weights["weight_hh"]
        steps = x.shape[1]
        h = np.zeros((len(x), steps + 1, self.units), np.float32)
        for t in range(steps):
            h[:, t + 1] = np.tanh(x[:, t] @ w + h[:, t] @ r + weights["bias_h"])

        def back(dys: list[Any]) -> tuple[Any, Any]:
            da, dh = np.zeros_like(h[:, 1:]), 0
            for t in reversed(range(steps)):
                da[:, t] = (dys[0][:, 0, t] + dh) * (1 - h[:, t + 1] ** 2)
                dh = da[:, t] @ r.T
            return [da @ w.T], {
                "weight_ih": np.einsum("btf,btu->fu", x, da),
                "weight_hh": np.einsum("btf,btu->fu", h[:, :-1], da),
                "bias_h": da.sum(axis=(0, 1)),
            }

        return [h[:, 1:]], back  # with None for `back`, only the forward pass is judged


LAYERS = {"rnn": ElmanRNN}
