"""What `nntr` and `nntr-record` share. Exit status 1 means a mismatch, and nothing else."""

import os
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import click

from nntr.errors import InputError, require

BAD_INPUT, INTERRUPTED, BROKEN_PIPE = 2, 130, 141
FILE = click.Path(path_type=Path)
force_option = click.option("--force", is_flag=True, help="Replace a file that we did not write.")


def complain(error: object) -> None:
    with suppress(OSError):
        click.echo(f"error: {error}", err=True)


def run(command: click.Command) -> NoReturn:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        status = _invoke(command)
    except KeyboardInterrupt:
        status = INTERRUPTED
    except BrokenPipeError:
        status = BROKEN_PIPE
    except Exception as error:
        _explain(error)
        status = BAD_INPUT
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # or Python would try again at exit, and change the status
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(status)


def _invoke(command: click.Command) -> int:
    """Not through `command.main`, which exits with 1 when a pipe closes."""
    require(sys.stdout, "the standard output is closed")
    try:
        with command.make_context(command.name, sys.argv[1:]) as context:
            return command.invoke(context) or 0
    except click.exceptions.Exit as done:  # after --help or --version
        return done.exit_code


def _explain(error: Exception) -> None:
    if isinstance(error, InputError):
        complain(error)
    elif isinstance(error, MemoryError):
        complain("there is not enough memory for this model")
    elif isinstance(error, OSError):  # files name themselves, so this is the report being printed
        complain(f"{error.filename or 'the standard output'}: {error.strerror}")
    elif isinstance(error, click.ClickException):
        with suppress(OSError):
            error.show()
    else:
        complain(f"this is a fault in nntr-parity itself:\n{traceback.format_exc()}")
