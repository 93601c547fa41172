"""Record goldens with Keras. This package is the only code that imports TensorFlow."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recorder.run.recording import Recording, record

__all__ = ["Recording", "record"]


def __getattr__(name: str) -> Any:
    """TensorFlow takes seconds to load, so `nntr-record` checks its input first."""
    if name in __all__:
        return getattr(import_module("recorder.run.recording"), name)
    raise AttributeError(f"module 'recorder' has no attribute {name!r}")
