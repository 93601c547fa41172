"""The golden suite, as Keras models. Importing a module registers its cases."""

from recorder.cases import cells, feedforward, inference, sequences, training, upstream  # noqa: F401
from recorder.cases.base import CASES, record_case

__all__ = ["CASES", "record_case"]
