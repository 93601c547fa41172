"""The `nntr-record` command."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from nntr import limits
from nntr.errors import InputError, located, require, unknown
from nntr.trace.base import Array
from nntr.ui.command import FILE, force_option, run
from nntr.users_code import import_name, users_code
from recorder.files.saved import MALFORMED, Saved, open_saved
from recorder.quiet import quietly
from recorder.run.batches import read_batch
from recorder.run.ownership import golden_paths

LARGE_BYTES = 50_000_000
POSITIVE = click.IntRange(min=1)


@click.command("nntr-record", context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("model")
@click.option(
    "-o", "--output", "stem", required=True, metavar="STEM", help="Write STEM.ini and STEM.info."
)
@click.option("--architecture", type=FILE, help="The model's JSON, for a file of weights alone.")
@click.option(
    "--data", type=FILE, help="An .npz with your batch: x and y, or arrays named by layer."
)
@click.option("--batch", type=POSITIVE, help="The batch size; with --data, its first rows.")
@click.option("--time", type=POSITIVE, help="The number of time steps.")
@click.option("--calls", type=POSITIVE, help="How many calls a stateful model's seeded stream has.")
@click.option("--train", is_flag=True, help="Record training too. The next four options imply it.")
@click.option("--iterations", type=click.IntRange(1, limits.ITERATIONS), help="[default: 10]")
@click.option("--loss", metavar="NAME[,NAME...]", help="Replace the loss, or each output's.")
@click.option("--optimizer", metavar="NAME[:RATE]", help="Replace it: sgd, adam, adamw or rmsprop.")
@click.option("--drop-constraints", is_flag=True, help="Train without the weights' constraints.")
@click.option("--seed", type=click.IntRange(min=0), help="For the inputs and labels. [default: 0]")
@force_option
@click.version_option(package_name="nntr-parity")
def nntr_record(
    model: str,
    stem: str,
    architecture: Path | None,
    data: Path | None,
    train: bool,
    iterations: int | None,
    loss: str | None,
    optimizer: str | None,
    drop_constraints: bool,
    force: bool,
    **sizes: int | None,
) -> None:
    """Record a golden from MODEL: a .keras, .h5 or .hdf5 file, or FILE.py:function.

    By default it holds what model.predict computes, layer by layer.
    """
    require(not model.endswith(".py"), f"{model}: name the function too, as {model}:function")
    require(
        Path(stem).name and not stem.endswith("/"),
        f"{stem}: -o takes the files' name without suffix",
    )
    from_code = model.rpartition(":")[0].endswith(".py")
    require(not (from_code and architecture), "--architecture is for a file of weights")
    info, _ = golden_paths(stem.removesuffix(".ini"), force)  # before the slow part
    saved = None if from_code else open_saved(Path(model), architecture)
    arrays = read_batch(data, sizes["batch"]) if data else {}
    loss_names = [name.strip() for name in loss.split(",")] if loss else None
    train = train or any((iterations, loss, optimizer, drop_constraints))
    with quietly():
        from recorder.run.recording import record

        with located(model):
            keywords = _model_keywords(
                model, saved, arrays, loss_names, _optimizer(optimizer), drop_constraints, train
            )
            given = sizes | {"iteration": iterations}
            keywords |= {key: value for key, value in given.items() if value is not None}
            if data:
                keywords["data"] = arrays
            with _progress() as callbacks:
                keywords.update(callbacks, file_name=info, force=force)
                recording = record(**keywords)
    for change in recording.changes:
        click.echo(f"changed: {change}")
    for weakness in recording.weaknesses:
        click.echo(f"weak: {weakness}")
    if losses := recording.losses:
        outcome = f"The loss went from {losses[0]:.4g} to {losses[-1]:.4g}."
    else:
        outcome = "It is an inference golden; for training, add --train."
    click.echo(f"Wrote {recording.info} and {recording.ini}. {outcome}")


def _model_keywords(
    model: str,
    saved: Saved | None,
    arrays: dict[str, Array],
    loss: Any,
    optimizer: Any,
    drop_constraints: bool,
    train: bool,
) -> dict[str, Any]:
    if saved:
        from recorder.files.loading import record_keywords

        shape = (None, *arrays["x"].shape[1:]) if "x" in arrays else None
        try:
            keywords = record_keywords(saved, loss, optimizer, drop_constraints, shape, train)
            return keywords | {"train": train}
        except InputError:
            raise
        except MALFORMED as error:
            raise InputError(f"its description is malformed ({error!r:.200})") from error
    function = import_name(model)
    with users_code("calling it"):
        made = function()
    # A function that returns record()'s keywords has record()'s default, which is to train.
    keywords = made if isinstance(made, dict) else {"model": made, "train": False}
    given = {"loss_fn_str": loss, "optimizer": optimizer, "drop_constraints": drop_constraints}
    return keywords | {key: value for key, value in (given | {"train": train}).items() if value}


def _optimizer(text: str | None) -> Any:
    from recorder.translate.optimizers import STOCK_OPTIMIZERS

    if not text:
        return None
    name, _, rate = text.lower().partition(":")
    if name.strip() not in STOCK_OPTIMIZERS:
        raise unknown("optimizer", name, STOCK_OPTIMIZERS)
    with located(f"--optimizer {text}", ValueError):
        return STOCK_OPTIMIZERS[name.strip()](*[float(rate)] if rate else [])


@contextmanager
def _progress() -> Iterator[dict[str, Any]]:
    """The callbacks of `record()`: a large golden's size and, in a terminal, a progress bar."""

    def tell_size(iterations: int, size: int) -> None:
        if size > LARGE_BYTES:
            click.echo(f"size: The golden will take {size / 1e6:,.0f} MB.")

    if not sys.stderr.isatty():
        yield {"starting": tell_size}
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(file=sys.stderr), transient=True) as bar:
        task = bar.add_task("Recording", total=None)

        def start(iterations: int, size: int) -> None:
            tell_size(iterations, size)
            bar.update(task, total=iterations)

        yield {"starting": start, "progress": lambda: bar.advance(task)}


def main() -> None:
    run(nntr_record)
