"""The golden suite, as Keras models. Importing a module registers its cases."""

from recorder.cases import (  # noqa: F401
    cells,
    featurewise,
    feedforward,
    inference,
    merging,
    sequences,
    spatial,
    training,
    upstream,
)
from recorder.cases.base import CASES, record_case

__all__ = ["CASES", "record_case"]
