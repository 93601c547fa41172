"""Time must grow no faster than the job, and memory not at all with the iterations."""

import tracemalloc
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import nntr
from benchmarks.timing import Row, race
from recorder import record
from recorder.framework import keras

USUAL = {"iterations": 10, "time steps": 20, "layers": 2}


def _golden(path: Path, sizes: dict[str, int], batch: int = 8, width: int = 32) -> Path:
    stack = [keras.layers.GRU(width, return_sequences=True) for _ in range(sizes["layers"])]
    model = [keras.Input(batch_shape=(batch, sizes["time steps"], width)), *stack]
    training = {"optimizer": keras.optimizers.SGD(0.1), "iteration": sizes["iterations"]}
    return record(model, path, loss_fn_str="mse", **training).info


def _peak_megabytes(golden: Path) -> float:
    tracemalloc.start()
    nntr.assert_parity(golden)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def rows(folder: Path) -> Iterator[Row]:
    usual = partial(nntr.assert_parity, _golden(folder / "usual", USUAL))
    for what, size in USUAL.items():
        larger = partial(nntr.assert_parity, _golden(folder / "larger", USUAL | {what: 10 * size}))
        ours, theirs = race(larger, usual, rounds=5)
        yield Row(f"Verdict, ten times the {what}", "the usual size", ours, theirs, 12)

    peaks = []
    for iterations in (10, 100):
        sizes = {"iterations": iterations, "time steps": 150, "layers": 1}
        golden = _golden(folder / "large", sizes, batch=128, width=64)
        peaks.append(_peak_megabytes(golden))
    work = f"Allocated memory, a {golden.stat().st_size / 1e9:.1f} GB trace of 100 iterations"
    golden.unlink()
    yield Row(work, "10 iterations", peaks[1], peaks[0], 1.1, "MB")
