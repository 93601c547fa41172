"""A forward-only port of that model. With --bug it sums the GRU's two biases in advance.

Usage: python forward.py TENSORS.npz OUT [--bug]
"""

import sys

import numpy as np

given = np.load(sys.argv[1])
w, r, bias_ih, bias_hh = (
    given[f"initial/gru/{name}"] for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
)
if "--bug" in sys.argv:
    bias_ih, bias_hh = bias_ih + bias_hh, 0 * bias_hh

x = given["initial/signal/input"][:, 0]  # (batch, time, features)
h = np.zeros((len(x), len(r)), np.float32)
for t in range(x.shape[1]):
    xz, xr, xg = np.split(x[:, t] @ w + bias_ih, 3, axis=1)
    hz, hr, hg = np.split(h @ r + bias_hh, 3, axis=1)
    update, reset = 1 / (1 + np.exp(-xz - hz)), 1 / (1 + np.exp(-xr - hr))
    h = update * h + (1 - update) * np.tanh(xg + reset * hg)
y = h @ given["initial/head/weight"] + given["initial/head/bias"]

np.savez(sys.argv[2], **{"0/gru/output": h, "0/head/output": y})
