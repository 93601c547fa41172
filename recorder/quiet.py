"""Keep TensorFlow's start-up messages off the terminal."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr


@contextmanager
def quietly() -> Iterator[None]:
    """Its C++ core writes to descriptor 2 before any log level applies. sys.stderr still works."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    sys.stderr.flush()
    with (
        open(os.dup(2), "w", buffering=1, errors="backslashreplace") as stderr,
        open(os.devnull, "wb") as nowhere,
        redirect_stderr(stderr),
        warnings.catch_warnings(action="ignore"),
    ):
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
