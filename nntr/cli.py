"""The `nntr` command."""

from pathlib import Path
from typing import Any

import click
import msgspec

from nntr.api import Options, examine
from nntr.command import BAD_INPUT, complain, run
from nntr.errors import InputError, NotApplicable, require
from nntr.parity.judge import Verdict
from nntr.parity.results import EXIT_STATUS, Result
from nntr.parity.tolerance import PRECISIONS
from nntr.report import count, remarks, report, summary
from nntr.trace.files import find_goldens, load

FILE = click.Path(path_type=Path)
paths_argument = click.argument("paths", nargs=-1, required=True, type=FILE, metavar="PATH...")
ini_option = click.option("--ini", type=FILE, help="The model, if it is not beside each golden.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="nntr-parity")
def nntr() -> None:
    """Hold an implementation of recurrent layers to Keras, and name its bug.

    Exit status: 0 pass, 1 mismatch, 2 bad input or usage, 3 inconclusive.
    """


@nntr.command()
@paths_argument
@ini_option
@click.option(
    "--candidate", type=FILE, help="Judge this trace (.info, .npz, .h5) against the golden."
)
@click.option(
    "--run",
    metavar="COMMAND",
    help="Run this program per golden; {ini} {golden} {out} {iterations} are filled in.",
)
@click.option("--impl", metavar="MODULE:NAME", help="Use these Python layers in place of ours.")
@click.option(
    "--holds",
    metavar="LAYER/TENSOR",
    multiple=True,
    help="A raw float32 candidate has only these tensors per iteration. Repeatable; takes *.",
)
@click.option("--timeout", default=60.0, show_default=True, help="Seconds that --run may take.")
@click.option(
    "--precision",
    type=click.Choice(list(PRECISIONS), case_sensitive=False),
    default="float32",
    help="The arithmetic that the port uses.",
)
@click.option("--tolerance", default=0.0, help="Also allow this share of a tensor's largest value.")
@click.option("--plot", type=FILE, help="Draw the first failing golden, or else the last.")
@json_option
def verify(
    paths: tuple[Path, ...], candidate: Path | None, plot: Path | None, as_json: bool, **given: Any
) -> int:
    """Judge goldens, or a port against them. A PATH is a golden or a folder of them."""
    goldens, options = find_goldens(paths), Options(**given)
    require(not candidate or len(goldens) == 1, "--candidate needs exactly one golden")
    if plot:
        from nntr import plotting

        plotting.check_target(plot)
    results: list[Result] = []
    errors: dict[str, str] = {}
    skipped: list[str] = []
    drawn: Verdict | None = None
    for golden in goldens:
        try:
            verdict = examine(golden, candidate, options)
        except NotApplicable as error:
            skipped.append(str(error))
        except InputError as error:
            if str(error) not in errors.values():
                complain(error)
            errors[str(golden)] = str(error)
        else:
            results.append(verdict.result)
            if plot and (drawn is None or drawn.result.passed):
                drawn = verdict
            if not as_json and (len(goldens) == 1 or remarks(verdict.result)):
                click.echo(report(verdict.result))
    if not (results or errors):
        raise InputError(f"{skipped[0]}, so nothing was compared")

    statuses = {EXIT_STATUS[result.status] for result in results}
    status = BAD_INPUT if errors else min(statuses - {0}, default=0)
    if as_json:
        unread: list[dict[str, Any]] = [
            {
                "golden": name,
                "passed": False,
                "first": None,
                "causes": [],
                "status": "error",
                "error": text,
            }
            for name, text in errors.items()
        ]
        _print_json({"passed": not status, "results": [*results, *unread], "skipped": skipped})
    elif results:
        click.echo(summary(results, len(errors), len(skipped)))
    if plot and drawn:
        plotting.draw(drawn, plot)
    return status


@nntr.command()
@click.argument("golden", type=FILE)
@ini_option
@click.option("--export", "target", type=FILE, help="Write the tensors to this .npz or .h5 file.")
def inspect(golden: Path, ini: Path | None, target: Path | None) -> None:
    """List every tensor's address, shape, byte offset and range."""
    from nntr.listing import listing
    from nntr.trace.named import export

    trace = load(golden, ini)
    if target:
        export(trace, target)
        click.echo(f"Wrote {count(trace.iterations, 'iteration')} to {target}.")
    else:
        for block in listing(trace):
            click.echo(block)


@nntr.command()
@paths_argument
@ini_option
@json_option
def mutate(paths: tuple[Path, ...], ini: Path | None, as_json: bool) -> None:
    """Say which faults of the catalogue these goldens would miss."""
    from nntr.faults.mutation import mutation_score

    score = mutation_score(load(golden, ini) for golden in find_goldens(paths))
    if as_json:
        _print_json(score)
        return
    for fault, needed in score.exposed_by.items():
        click.echo(f"MISSED {fault}: needs {needed}")
    click.echo(f"Caught {len(score.caught)} of {len(score.caught) + len(score.missed)} faults.")


def _print_json(value: object) -> None:
    click.echo(msgspec.json.encode(value))  # NaN and infinity become null


def main() -> None:
    run(nntr)
