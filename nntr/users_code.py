"""Run Python code that the user names on the command line. Its errors are bad input."""

import importlib
import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from nntr.errors import InputError, require, unknown


def import_name(reference: str) -> Any:
    """MODULE:NAME, found from the working directory, or FILE.py:NAME."""
    module, _, name = reference.rpartition(":")
    require(module and name, "must be MODULE:NAME or FILE.py:NAME")
    is_file = module.endswith(".py")
    require(not is_file or Path(module).is_file(), "there is no such file")
    folder = str(Path(module).resolve().parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.insert(0, folder)
    with users_code("importing it"):
        names = runpy.run_path(module) if is_file else vars(importlib.import_module(module))
    if name not in names:
        raise unknown("name", name, names)
    return names[name]


@contextmanager
def users_code(doing: str) -> Iterator[None]:
    try:
        with redirect_stdout(sys.stderr):  # the standard output is the report's
            yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{Path(place.filename).name}:{place.lineno}"
        said = " ".join(str(error).split())
        raise InputError(f"{doing} raised {type(error).__name__} at {where}: {said}") from error
