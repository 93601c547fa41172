"""Traces as named arrays: .npz, .h5, or a Python mapping. Any subset of the tensors will do."""

import re
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from nntr import limits
from nntr.atomic import replacing, require_replaceable
from nntr.errors import InputError, located, require, unknown
from nntr.spec.base import Shape
from nntr.spec.graph import Graph, Slot
from nntr.trace.base import (
    INITIAL,
    Frame,
    Trace,
    address,
    candidate_slots,
    initial_slots,
)
from nntr.trace.containers import DAMAGED, LazyArray, named_arrays

HDF5_SUFFIXES = (".h5", ".hdf5")
_ADDRESS = re.compile(r"(initial|\d+)/.+/[^/]+")


class NamedTrace(Trace):
    format = "named"

    def __init__(self, name: str, graph: Graph, arrays: Mapping[str, LazyArray]) -> None:
        initial = {slot.key.lower(): slot for slot in initial_slots(graph)}
        later = {slot.key.lower(): slot for slot in candidate_slots(graph)}
        # nntrainer's model goldens have a new batch in each iteration.
        later |= {key.lower(): graph.slots[key] for key in graph.inputs + graph.labels}
        later |= {alias.lower(): graph.slots[key] for alias, key in graph.aliases.items()}
        self._arrays: dict[int, dict[str, LazyArray]] = {}
        for given, array in arrays.items():
            when, _, key = given.lower().strip("/").partition("/")
            iteration = int(when) if when.isdecimal() and len(when) < 10 else INITIAL
            slot = (initial if when == "initial" else later if iteration >= 0 else {}).get(key)
            if slot is None:
                known = [address(INITIAL, slot.key) for slot in initial.values()]
                known += [address(max(iteration, 0), slot.key) for slot in later.values()]
                raise unknown("tensor", given, known)
            if not fits(array.shape, slot):
                raise InputError(f"{given} has shape {array.shape}, not {slot.shape}")
            frame = self._arrays.setdefault(iteration, {})
            require(slot.key not in frame, f"{given} is given twice")
            frame[slot.key] = array
        iterations = max(self._arrays, default=INITIAL) + 1
        require(iterations, "holds no tensor of any iteration, so there is nothing to compare")
        limits.within(limits.ITERATIONS, iterations, "iterations")
        super().__init__(name, graph, iterations)

    def frame(self, iteration: int) -> Frame:
        with located(self.name, *DAMAGED):
            arrays = {key: array.read() for key, array in self._arrays.get(iteration, {}).items()}
        return {key: array.reshape(self.graph.slots[key].shape) for key, array in arrays.items()}

    def held(self, iteration: int) -> list[str]:
        return list(self._arrays.get(iteration, {}))


def fits(shape: Shape, slot: Slot) -> bool:
    """Axes of length one may be added or left out, and the array may be flat."""
    axes = [n for n in shape if n != 1]
    return axes in ([n for n in slot.shape if n != 1], [slot.size])


def in_memory(arrays: Mapping[str, ArrayLike]) -> dict[str, LazyArray]:
    stored = {}
    for name, values in arrays.items():
        array = np.asarray(values)
        require(array.dtype.kind in "fiub", f"{name!r} holds {array.dtype}, not numbers")
        stored[name] = LazyArray(array.shape, array.dtype, array.view)
    return stored


def export(trace: Trace, path: Path, force: bool = False) -> None:
    """Write every tensor under the name that a candidate gives it."""
    suffixes = (".npz", *HDF5_SUFFIXES)
    require(path.suffix.lower() in suffixes, f"{path}: the name must end in .npz or .h5")
    if not force:
        require_replaceable(path, "an earlier export", _is_export)
    with replacing(path) as [draft]:
        write_named(trace, draft)


def _is_export(path: Path) -> bool:
    try:
        names = list(named_arrays(path))
    except DAMAGED:
        return False
    has_input = any(name.startswith("initial/") and name.endswith("/input") for name in names)
    has_run = any(name.startswith("0/") for name in names)
    return has_input and has_run and all(map(_ADDRESS.fullmatch, names))


def write_named(trace: Trace, path: Path) -> None:
    arrays = (
        (address(iteration, key), array)
        for iteration in range(INITIAL, trace.iterations)
        for key, array in trace.frame(iteration).items()
        if key not in trace.graph.unstored
    )
    if path.suffix.lower() in HDF5_SUFFIXES:
        import h5py

        with h5py.File(path, "w") as file:
            for name, array in arrays:
                file[name] = array
    else:
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in arrays:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array)
