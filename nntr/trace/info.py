"""nntrainer's .info layout: a flat run of little-endian float32 values with no header."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

import numpy as np

from nntr import limits
from nntr.errors import InputError, require
from nntr.spec.graph import Graph, Slot
from nntr.trace.base import (
    INITIAL,
    Frame,
    Trace,
    address,
    candidate_slots,
    initial_slots,
    iteration_slots,
    unknown_tensor,
)

FLOAT = np.dtype("<f4")


class _Block:
    """Slots stored one after another."""

    def __init__(self, slots: list[Slot]) -> None:
        self.slots = slots
        *starts, self.size = accumulate((slot.size for slot in slots), initial=0)
        self.starts = {slot.key: start for slot, start in zip(slots, starts)}

    def key_at(self, position: int) -> str:
        return [key for key, start in self.starts.items() if start <= position][-1]


class InfoTrace(Trace):
    """Memory-mapped. With `only`, the file has no preamble, and just those slots per iteration."""

    format = "info"

    def __init__(self, path: Path, graph: Graph, only: list[Slot] | None = None) -> None:
        head, body = ([], only) if only else (initial_slots(graph), iteration_slots(graph))
        self._head, self._body = _Block(head), _Block(body)
        size = path.stat().st_size
        require(size, "the file is empty")
        iterations, rest = divmod(size - 4 * self._head.size, 4 * self._body.size)
        if rest or iterations < 1:
            raise InputError(self._misfit(size, iterations, rest))
        limits.within(limits.ITERATIONS, iterations, "iterations")
        super().__init__(str(path), graph, iterations)
        self.floats = np.asarray(np.memmap(path, FLOAT, "r"))

    def _misfit(self, size: int, iterations: int, rest: int) -> str:
        if iterations < 0:
            missing = address(INITIAL, self._head.key_at(size // 4))
        else:
            missing = address(iterations, self._body.key_at(rest // 4))
        return (
            f"ends at {missing}: it is truncated, or the INI does not fit it ({size} bytes; the "
            f"model needs {4 * self._head.size}, then {4 * self._body.size} per iteration)"
        )

    def _locate(self, iteration: int) -> tuple[_Block, int]:
        if iteration == INITIAL:
            return self._head, 0
        return self._body, self._head.size + iteration * self._body.size

    def frame(self, iteration: int) -> Frame:
        block, base = self._locate(iteration)
        values = self.floats[base : base + block.size]
        return {
            slot.key: values[start : start + slot.size].reshape(slot.shape)
            for slot, start in zip(block.slots, block.starts.values())
        }

    def held(self, iteration: int) -> list[str]:
        return list(self._locate(iteration)[0].starts)

    def new_feeds(self, iteration: int) -> list[str]:
        return []

    def offset(self, iteration: int, key: str) -> int:
        block, base = self._locate(iteration)
        return 4 * (base + block.starts[key])


def whole_size(graph: Graph, iterations: int) -> int:
    """The bytes of a .info file."""
    head, body = _Block(initial_slots(graph)), _Block(iteration_slots(graph))
    return FLOAT.itemsize * (head.size + iterations * body.size)


def has_info_size(golden: Trace, path: Path) -> bool:
    """Could the file be a .info with all of the golden's iterations, or its first ones?"""
    head = whole_size(golden.graph, 0)
    iterations, rest = divmod(path.stat().st_size - head, whole_size(golden.graph, 1) - head)
    return not rest and 0 < iterations <= golden.iterations


def matching_slots(graph: Graph, patterns: Sequence[str]) -> list[Slot]:
    """The slots of each pattern in turn."""
    slots = candidate_slots(graph)
    chosen: dict[str, Slot] = {}
    for pattern in patterns:
        found = {s.key: s for s in slots if fnmatchcase(s.key.lower(), pattern.lower())}
        if not found:
            raise unknown_tensor(graph, pattern, pattern, (slot.key for slot in slots))
        chosen |= found
    return list(chosen.values())


def write_info(file: BinaryIO, graph: Graph, initial: Frame, frames: Iterable[Frame]) -> None:
    write_frames(file, initial_slots(graph), [initial])
    write_frames(file, iteration_slots(graph), frames)


def write_frames(file: BinaryIO, slots: list[Slot], frames: Iterable[Frame]) -> None:
    """Write one frame at a time, so that a long run never sits in memory."""
    for frame in frames:
        for slot in slots:
            file.write(np.ascontiguousarray(frame[slot.key], FLOAT).reshape(slot.size).data)
