"""Inference goldens, as whole processes, against a script that loads Keras and compares."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import nntr
from benchmarks.timing import BIN, Row, process, race
from nntr.trace.layouts import joined_inputs
from recorder.framework import keras

SCRIPT = """import sys, keras, numpy as np
model, x, y = keras.models.load_model(sys.argv[1], compile=False), *map(np.load, sys.argv[2:])
np.testing.assert_allclose(model.predict(x, verbose=0), y, atol=1e-5)"""
AGAINST = "a Keras script"
PUBLISHED = "autoencoder_lstm_k3140.keras"


def _models(folder: Path) -> dict[str, Path]:
    keras.utils.set_random_seed(0)
    small = [keras.Input((12, 4)), keras.layers.GRU(8), keras.layers.Dense(2)]
    keras.Sequential(small).save(folder / "small.keras")
    models = {"a small GRU": folder / "small.keras"}
    if data := os.environ.get("NNTR_TEST_DATA"):
        models["a published LSTM autoencoder"] = Path(data, "keras-models", PUBLISHED)
    return models


def rows(folder: Path) -> Iterator[Row]:
    golden, x, right, wrong = (folder / name for name in ("g.info", "x.npy", "y.npy", "off.npy"))
    printed = folder / "y.csv"
    for name, model in _models(folder).items():
        recording = process(BIN / "nntr-record", model, "-o", golden.with_suffix(""))
        recording()
        [inputs] = joined_inputs(nntr.load(golden))
        y = keras.models.load_model(model, compile=False).predict(inputs, verbose=0)
        noise = np.random.default_rng(0).normal(0, 1e-2 * y.std(), y.shape)
        np.save(x, inputs)
        np.save(right, y)
        np.save(wrong, y + noise)
        np.savetxt(printed, y.reshape(len(y), -1), "%.9g", ",")

        verify = (BIN / "nntr", "verify", golden, "--candidate")
        call = f"import nntr; nntr.assert_parity({str(golden)!r}, {str(right)!r})"
        works = {
            "Recording": recording,
            "A pass from `.npy`": process(*verify, right),
            "A pass from `.csv`": process(*verify, printed),
            "A pass from Python": process(sys.executable, "-c", call),
            "An unexplained failure": process(*verify, wrong, status=1),
        }
        script = process(sys.executable, "-c", SCRIPT, model, x, right)
        theirs, *ours = race(script, *works.values(), rounds=3)
        for work, seconds in zip(works, ours):
            yield Row(f"{work}, inference of {name}", AGAINST, seconds, theirs)
