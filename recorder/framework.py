"""TensorFlow and Keras, or one line on how to get them."""

import os
from typing import Any

from nntr.errors import InputError, require

os.environ.setdefault("KERAS_BACKEND", "tensorflow")
try:
    import keras
    import tensorflow as tf
except ModuleNotFoundError as error:
    raise InputError(
        f"recording needs {error.name}: install the extra nntr-parity[record]"
    ) from error

require(
    keras.backend.backend() == "tensorflow",
    f"goldens come from TensorFlow, but Keras runs on {keras.backend.backend()}: "
    "set KERAS_BACKEND=tensorflow",
)

# Neither framework has type annotations, so these say only what a value is meant to be.
KerasLayer = Any
Tensor = Any

__all__ = ["KerasLayer", "Tensor", "keras", "tf"]
