"""A random saved model's golden is what Keras computes after its own reload, or it is refused.

For a longer search, set NNTR_SAVED_SEEDS to the number of seeds for each format.
"""

import importlib
import os
from collections import Counter

import numpy as np
import pytest

import nntr
from recorder import record
from recorder.files.loading import record_keywords
from recorder.files.saved import open_saved
from tests.random_saved_models import RandomModel

SEEDS = int(os.environ.get("NNTR_SAVED_SEEDS", 4))
ITERATIONS = 3
FORMATS = [(library, suffix) for library in ("keras", "tf_keras") for suffix in (".keras", ".h5")]


def outputs_of(model, x):
    """In training mode, as a golden has them. The moving statistics are put back."""
    before = model.get_weights()
    outputs = model(x, training=True)
    model.set_weights(before)
    return [np.asarray(y) for y in (outputs if isinstance(outputs, list) else [outputs])]


def reloaded(library, path, made):
    """None where Keras cannot read its own file, or reads it as another model."""
    try:
        model = library.models.load_model(str(path))
        outputs = outputs_of(model, made.x)
    except Exception:
        return None
    pairs = zip(outputs, outputs_of(made.model, made.x))
    return model if all(np.allclose(a, b, atol=1e-6) for a, b in pairs) else None


def training_losses(model, x, y):
    # Keras 3 cannot train with the optimizer object that it loads from an .h5 file.
    optimizer = type(model.optimizer).from_config(model.optimizer.get_config())
    model.compile(optimizer, model.loss, run_eagerly=True, jit_compile=False)
    losses = []
    for _ in range(ITERATIONS):
        model.reset_metrics()
        losses.append(model.train_on_batch(x, y if y[1:] else y[0], return_dict=True)["loss"])
    return losses


def judge(library, suffix, seed, folder):
    """What became of one seed's file. A golden that differs from Keras raises AssertionError."""
    path = folder / f"model{seed}{suffix}"
    try:
        made = RandomModel(library, seed)
        made.model.save(str(path))
    except (TypeError, ValueError, RuntimeError):
        return "Keras cannot save it"
    try:
        keywords = record_keywords(open_saved(path, None), None, None, False)
        recording = record(
            file_name=folder / "golden", x=[made.x], y=made.y, iteration=ITERATIONS, **keywords
        )
    except nntr.InputError as error:
        assert "\n" not in str(error) and "Keras refuses it" not in str(error), (seed, error)
        return "refused"

    model, golden = reloaded(library, path, made), nntr.load(recording.info)
    ours = [golden[f"0/{loss.inputs[0]}"] for loss in golden.graph.losses]
    ours = [np.moveaxis(y, 1, -1) for y in ours]  # a convolution's channels are stored first
    for theirs in outputs_of(model or made.model, made.x):
        errors = [np.abs(y.ravel() - theirs.ravel()).max() for y in ours if y.size == theirs.size]
        assert min(errors) <= 1e-5 * max(1, np.abs(theirs).max()), f"seed {seed}: outputs"
    if model is None and any("has loaded the file" in change for change in recording.changes):
        return "recorded, but only its outputs can be checked"
    expected = training_losses(model or made.model, made.x, made.y)
    assert recording.losses == pytest.approx(expected, rel=1e-5), f"seed {seed}: losses"
    return "recorded"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("library", "suffix"), FORMATS)
def test_a_random_file_records_what_keras_reloads_or_is_refused(library, suffix, tmp_path):
    first = 1000 * FORMATS.index((library, suffix))
    outcomes = Counter(
        judge(importlib.import_module(library), suffix, seed, tmp_path)
        for seed in range(first, first + SEEDS)
    )
    print(dict(outcomes))
    assert outcomes["recorded"] >= SEEDS / 2, outcomes
