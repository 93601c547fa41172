"""Probabilities of 1e-8 and 1e-6 are both nearly zero, yet their logits are 4.6 apart.

So each is also judged against its own size, which is to compare their logarithms.
"""

import numpy as np

from nntr.trace.base import Array

# Below this, an honest port's digits give out. A sigmoid may be a float64 (1 + tanh(x/2)) / 2.
FAINTEST = {"softmax": 1e-30, "sigmoid": 1e-10}
# Values on such a grid were rounded to it: as a float32 difference from 1/2, or in print.
BINARY_GRID, DECIMAL_GRID = 2.0**-26, 1e-9


def own_sizes(got: Array, activation: str) -> Array:
    """What to divide each probability's error by: infinity where it has no digits to compare."""
    p = got.astype(np.float64)
    decimals = p / DECIMAL_GRID
    rounded = (p % BINARY_GRID == 0) | (np.abs(decimals - np.round(decimals)) <= 1e-7 * decimals)
    # The least value may be where the port clamps its logits, or flushes to zero.
    unusable = rounded | (p <= max(p.min(), 0))
    return np.where(unusable, np.inf, p + FAINTEST[activation])
