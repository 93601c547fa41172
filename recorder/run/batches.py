"""The user's own batch, from a file or a mapping. No TensorFlow."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nntr.errors import located, require
from nntr.trace import containers
from nntr.trace.base import Array


def read_batch(
    source: Mapping[str, Any] | str | os.PathLike[str], batch: int | None
) -> dict[str, Array]:
    """The first `batch` rows of each array, or all of them."""
    with located("the data" if isinstance(source, Mapping) else source, *containers.DAMAGED):
        if isinstance(source, Mapping):
            arrays = {name: np.asarray(values) for name, values in source.items()}
        else:
            named = containers.named_arrays(Path(source))
            arrays = {name: array.read() for name, array in named.items()}
        has_rows = arrays and all(array.ndim for array in arrays.values())
        require(has_rows, "needs arrays with a batch axis")
        rows = min(map(len, arrays.values()))
        require((batch or 0) <= rows, f"has {rows} rows, fewer than --batch")
    return {name: array[:batch] for name, array in arrays.items()}
