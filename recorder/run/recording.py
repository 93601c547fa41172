"""`record()`: train a Keras model, and write NAME.info and NAME.ini."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from nntr import limits
from nntr.atomic import replacing
from nntr.errors import Diverged, InputError, require
from nntr.spec.graph import Graph
from nntr.spec.ini_writer import format_ini
from nntr.spec.losses import OnLogitsSpec
from nntr.trace.base import Array, Frame
from nntr.trace.info import InfoTrace, write_info
from nntr.trace.weakness import weaknesses
from recorder.calls import flatten
from recorder.framework import keras, tf
from recorder.run.capture import Capture
from recorder.run.ownership import SIGNATURE, golden_paths
from recorder.run.preparation import RecordOptions, Setup
from recorder.run.scaling import avoid_saturation
from recorder.translate.model import with_model_loss

MOST_GROWTH = 10  # of the loss, before the run counts as diverging


class Recording(NamedTuple):
    info: Path
    ini: Path
    x: list[Array]  # in Keras's layout
    y: list[Array]
    losses: list[float]  # the total of each iteration, as Keras reports it
    changes: list[str]  # how the golden differs from the model as given
    weaknesses: list[str]  # why the run may be too weak to judge a port


def record(
    model: Any = None, file_name: str | os.PathLike[str] = "golden.info", **keywords: Any
) -> Recording:
    """Train a copy of `model`, and write every tensor of every iteration.

    `model` is a Keras model, or a list of layers that starts with `keras.Input`; or give `inputs`
    and `outputs`. See `RecordOptions` for the other keywords. Bad input raises InputError.
    """
    options = RecordOptions(**keywords)
    info, ini = golden_paths(file_name, options.force)
    require(options.iteration >= 1, "there must be at least one iteration")
    require(options.seed >= 0, "the seed must not be negative")
    limits.within(limits.ITERATIONS, options.iteration, "iterations")
    flat = flatten(model, options.inputs, options.outputs, options.input_shape)
    with tf.device("/CPU:0"):  # a GPU may multiply in fewer bits than float32 has
        return _write(Setup(model, flat, options), info, ini)


def _write(setup: Setup, info: Path, ini: Path) -> Recording:
    graph, options, changes = setup.graph, setup.options, setup.plan.changes
    model = with_model_loss(setup.model, setup.plan)
    for loss in Graph(model).losses:
        if isinstance(loss.spec, OnLogitsSpec):
            changes.append(
                f"{loss.inputs[0]} holds logits; a port may give what follows the final "
                f"activation as {loss.outputs[1]}."
            )
    capture = Capture(setup.plan, graph, setup.optimizer, setup.x | setup.y)
    _require_finite(capture.initial(), "the model holds", InputError)
    avoid_saturation(setup, capture)
    terms = [slot.key for slot in graph.slots.values() if slot.kind == "loss"]
    losses: list[float] = []

    def frames() -> Iterator[Frame]:
        for iteration, frame in enumerate(capture.frames(options.iteration)):
            hint = "the run diverges (lower the rate or the inputs)"
            _require_finite(frame, f"{hint}: iteration {iteration} has", Diverged)
            losses.append(sum(float(frame[key]) for key in terms))
            yield frame
            if options.progress:
                options.progress()

    with replacing(info, ini) as (info_draft, ini_draft):
        with info_draft.open("wb") as file:
            write_info(file, graph, capture.initial(), frames())
        weak = [each.reason for each in weaknesses(InfoTrace(info_draft, graph), 0, 0)]
        weak += _divergence(losses)
        versions = f"Keras {keras.__version__} on TensorFlow {tf.__version__}"
        comments = (
            f"{SIGNATURE} with {versions}.",
            f"Seed: {options.seed}",
            f"Iterations: {options.iteration}",
            *(f"Changed: {change}" for change in changes),
            *(f"Weak: {weakness}" for weakness in weak),
        )
        ini_draft.write_text(
            format_ini(replace(model, comments=comments)), encoding="utf-8", newline="\n"
        )
    return Recording(info, ini, [*setup.x.values()], [*setup.y.values()], losses, changes, weak)


def _divergence(losses: list[float]) -> Iterator[str]:
    if max(losses) > MOST_GROWTH * losses[0]:
        yield (
            f"The loss diverges, from {losses[0]:.3g} to {max(losses):.3g}, so later iterations "
            "are mostly noise. Lower the learning rate (--optimizer sgd:0.001) or --iterations."
        )


def _require_finite(frame: Frame, context: str, error: type[InputError]) -> None:
    for key, array in frame.items():
        if not np.isfinite(array).all():
            raise error(f"{context} a value that is not finite in {key}")
