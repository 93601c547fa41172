"""The one exception that bad input raises, and how it learns where it happened."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Bad input or usage. The message is one line: the file, the place and the cause."""


@contextmanager
def located(place: object, *also: type[Exception]) -> Iterator[None]:
    """Put `place` before an InputError's message; turn an OSError, or one of `also`, into one."""
    caught: tuple[type[Exception], ...] = (InputError, OSError, *also)
    try:
        yield
    except caught as error:
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        if not isinstance(error, InputError):
            cause = " ".join(cause.split())
        raise InputError(f"{place}: {cause}") from error


class NotApplicable(InputError):
    """The golden has none of the user's layers. In a suite, it is skipped."""


class Diverged(InputError):
    """Training reached a value that is not finite, so there is no golden to write."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def unknown(what: str, name: str, known: Iterable[str]) -> InputError:
    """An error for a name that does not exist, with the nearest one that does."""
    from difflib import get_close_matches

    nearest = get_close_matches(name[:200], list(known), n=1, cutoff=0)
    return InputError(
        f"unknown {what} {name!r}" + (f"; the nearest is {nearest[0]!r}" if nearest else "")
    )
