"""Run a program within a time limit, and leave nothing of it running."""

import os
import signal
import subprocess
from collections import deque
from contextlib import suppress
from threading import Thread
from typing import IO

from nntr.errors import InputError

STDERR_BYTES = 4000  # of its end, shown when the program fails


def run_process(arguments: list[str], timeout: float) -> None:
    """Without a shell. Anything but exit status 0 is bad input."""
    null = subprocess.DEVNULL
    process = subprocess.Popen(
        arguments, 0, stdin=null, stdout=null, stderr=subprocess.PIPE, start_new_session=True
    )
    tail: deque[int] = deque(maxlen=STDERR_BYTES)
    reader = Thread(target=_keep_tail, args=(process.stderr, tail), daemon=True)
    try:
        reader.start()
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
        reader.join(1)  # a child that left the process group may hold the pipe open
        said = bytes(tail.copy()).decode(errors="replace").strip()
        raise InputError(f"{problem}; its stderr:\n{said}" if said else problem)


def _keep_tail(pipe: IO[bytes], tail: deque[int]) -> None:
    with pipe:
        while chunk := pipe.read(1 << 16):
            tail.extend(chunk[-STDERR_BYTES:])
