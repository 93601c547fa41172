"""Hold an implementation of recurrent layers to Keras, and name its bug.

The functions load on first use, so that the pytest plugin costs other test suites nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nntr.errors import InputError

if TYPE_CHECKING:
    from nntr.api import Layer, Result, assert_parity, load, verify

__all__ = ["InputError", "Layer", "Result", "assert_parity", "load", "verify"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module("nntr.api"), name)
    raise AttributeError(f"module 'nntr' has no attribute {name!r}")
