"""What `nntr` and `nntr-record` share: bad input is one line and exit status 2."""

import os
import sys
from typing import NoReturn

import click

from nntr.errors import InputError

BAD_INPUT = 2


def complain(error: object) -> None:
    click.echo(f"error: {error}", err=True)


def run(command: click.Command) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        status = command.main(standalone_mode=False)
        sys.stdout.flush()
    except InputError as error:
        complain(error)
        status = BAD_INPUT
    except MemoryError:
        complain("there is not enough memory for this model")
        status = BAD_INPUT
    except click.ClickException as error:
        error.show()
        status = BAD_INPUT
    except click.Abort:
        status = 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    sys.exit(status)
