"""Write files so that a reader sees the old ones or the new ones, never part of one."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from nntr.errors import located, require
from nntr.signals import Terminated, cleaning_up_on_signals


def require_replaceable(target: Path, kind: str, is_of_kind: Callable[[Path], bool]) -> None:
    """Refuse to write over a file that is not of the kind that we write there."""
    with located(target):
        require(not target.is_dir(), "is a folder")
        if target.exists():
            require(target.is_file(), "is no regular file")
            require(
                not target.stat().st_size or is_of_kind(target),
                f"exists, and is not {kind}; choose another name, or replace it with --force",
            )


@contextmanager
def replacing(*targets: Path) -> Iterator[list[Path]]:
    """Yield a draft path for each target (all in one folder); move them into place on success."""
    folder = targets[0].parent
    with cleaning_up_on_signals():
        with located(targets[0]):
            require(not any(target.is_dir() for target in targets), "is a folder")
            folder.mkdir(parents=True, exist_ok=True)
            scratch = TemporaryDirectory(dir=folder, prefix=".draft-")
        with scratch:
            drafts = [Path(scratch.name, target.name) for target in targets]
            try:
                yield drafts
            except OSError:
                with located(targets[0]):
                    raise
            with located(targets[0]):
                _move_together(drafts, targets)


def _move_together(drafts: list[Path], targets: tuple[Path, ...]) -> None:
    try:
        for draft, target in zip(drafts, targets):
            os.replace(draft, target)
    except (KeyboardInterrupt, Terminated):
        # Files that belong together must not be left half old and half new.
        for draft, target in zip(drafts, targets):
            if draft.exists():
                os.replace(draft, target)
        raise
