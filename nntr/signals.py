"""Let SIGTERM and SIGHUP stop the user's program and remove temporary files before they end us."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

ENDING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Terminated(BaseException):
    """Unwinds the stack, as KeyboardInterrupt does."""


@contextmanager
def cleaning_up_on_signals() -> Iterator[None]:
    """A signal that the process ignores or handles itself is left as it is."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    ours = [n for n in ENDING if in_main_thread and signal.getsignal(n) == signal.SIG_DFL]
    received: list[int] = []

    def unwind(number: int, frame: object) -> None:
        received.append(number)
        if len(received) == 1:  # a second one must not cut the cleaning short
            raise Terminated

    for number in ours:
        signal.signal(number, unwind)
    try:
        yield
    finally:
        for number in ours:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
