"""`--run`: start the user's program, without a shell, and open the trace that it writes."""

import os
import re
import shlex
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from nntr.errors import InputError, located, require
from nntr.trace.base import Trace
from nntr.trace.files import PathLike, open_trace

STDERR_BYTES = 4000  # of its end, shown when the program fails


@contextmanager
def program_trace(
    golden: Trace, ini: PathLike, command: str | Sequence[str], timeout: float, holds: Sequence[str]
) -> Iterator[Trace]:
    with located("--run", ValueError):
        words = shlex.split(command) if isinstance(command, str) else list(map(str, command))
        require(any("{out}" in word for word in words), "the command must write its trace to {out}")
        require(0 < timeout < 1e9, "the time limit must be above 0")
    with TemporaryDirectory(prefix="nntr-", ignore_cleanup_errors=True) as folder:
        out = Path(folder, "candidate")
        values = {
            "ini": os.path.abspath(ini),
            "golden": os.path.abspath(golden.name),
            "out": str(out),
            "iterations": str(golden.iterations),
        }
        # One pass, after splitting: a file's name stays one argument, whatever it holds.
        placeholder = re.compile(rf"\{{({'|'.join(values)})\}}")
        arguments = [placeholder.sub(lambda match: values[match[1]], word) for word in words]
        with located(f"{golden.name}: --run {words[0]}"):
            _run(arguments, Path(folder, "stderr"), timeout)
            # numpy.savez adds .npz to the name, and a program may add a suffix of its own.
            written = list(Path(folder).glob("candidate*"))
            require(len(written) == 1, f"wrote {len(written)} files at {{out}}, not one")
            try:
                trace = open_trace(written[0], golden.graph, holds)
            except InputError as error:  # the temporary path would mean nothing to the user
                raise InputError(str(error).replace(str(written[0]), "{out}")) from error
        trace.name = command if isinstance(command, str) else shlex.join(words)
        yield trace


def _run(arguments: list[str], log: Path, timeout: float) -> None:
    with log.open("w+b") as stderr:
        null = subprocess.DEVNULL
        process = subprocess.Popen(
            arguments, stdin=null, stdout=null, stderr=stderr, start_new_session=True
        )
        try:
            status = process.wait(timeout)
            problem = f"exited with status {status}" if status else ""
            if status < 0:
                problem = f"was ended by a signal ({signal.strsignal(-status)})"
        except subprocess.TimeoutExpired:
            problem = f"was stopped after {timeout:g} s; raise --timeout if it needs longer"
        finally:
            if os.name == "posix":  # its children too
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.wait()
        if problem:
            stderr.seek(max(0, log.stat().st_size - STDERR_BYTES))
            said = stderr.read().decode(errors="replace").strip()
            raise InputError(f"{problem}; its stderr:\n{said}" if said else problem)
