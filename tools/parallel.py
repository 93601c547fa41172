"""Spread work that needs TensorFlow or PyTorch over the cores."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def in_shares(work: Callable[..., list[T]], *arguments: Any) -> list[T]:
    """Call `work(share, *arguments)` in each process, where `share` is a slice of the whole."""
    workers = min(os.cpu_count() or 1, 8)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        shares = [pool.submit(work, slice(n, None, workers), *arguments) for n in range(workers)]
        return [item for share in shares for item in share.result()]
