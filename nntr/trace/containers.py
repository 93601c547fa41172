"""Open .npz and HDF5 files as plain named arrays: no code, no other file, no surprise size."""

import lzma
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from math import prod
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, NamedTuple

import numpy as np

from nntr import limits
from nntr.errors import located, require
from nntr.spec.base import Shape
from nntr.trace.base import Array

ZIP_MAGIC, HDF5_MAGIC = b"PK\x03\x04", b"\x89HDF\r\n\x1a\n"
NPY_MAGIC = b"\x93NUMPY"
# What zipfile, NumPy and h5py raise on a damaged file.
DAMAGED = (
    zipfile.BadZipFile, zlib.error, EOFError, ValueError, KeyError, RuntimeError, TypeError,
    OverflowError, SyntaxError, SystemError, lzma.LZMAError, TokenError,
)  # fmt: skip


class LazyArray(NamedTuple):
    """An array that is read only on demand."""

    shape: Shape
    dtype: np.dtype[Any]
    read: Callable[[], Array]


def loaded(array: Array) -> LazyArray:
    return LazyArray(array.shape, array.dtype, array.view)


def npy_array(path: Path) -> LazyArray:
    """Memory-mapped, so a header that promises more than the file holds allocates nothing."""
    require(magic(path).startswith(NPY_MAGIC), "is not a .npy file")
    array = np.asarray(np.lib.format.open_memmap(path, "r"))
    require(array.dtype.kind in "fiub", f"holds {array.dtype}, not numbers")
    limits.within(limits.TENSOR_VALUES, array.size, "values")
    return loaded(array)


def magic(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(len(HDF5_MAGIC))


def named_arrays(path: Path) -> dict[str, LazyArray]:
    if magic(path) == HDF5_MAGIC:
        arrays = hdf5_arrays(open_hdf5(path))
    else:
        archive = open_zip(path)
        arrays = {name.removesuffix(".npy"): _npy(archive, name) for name in archive.namelist()}
        _check_size(arrays)
    for name, array in arrays.items():
        require(array.dtype.kind in "fiub", f"{name!r} holds {array.dtype}, not numbers")
    return arrays


def open_zip(path: Path) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(path)
    unpacked = sum(member.file_size for member in archive.infolist())
    limits.within(limits.UNPACKED_BYTES, unpacked, "unpacked bytes")
    return archive


def _npy(archive: zipfile.ZipFile, member: str) -> LazyArray:
    formats = np.lib.format
    with located(repr(member), *DAMAGED), archive.open(member) as file:
        first = formats.read_magic(file) == (1, 0)
        header = formats.read_array_header_1_0 if first else formats.read_array_header_2_0
        shape, _, dtype = header(file)

    def read() -> Array:
        with located(repr(member), *DAMAGED), archive.open(member) as file:
            return formats.read_array(file, allow_pickle=False)

    return LazyArray(shape, dtype, read)


def open_hdf5(source: Path | IO[bytes]) -> Any:
    import h5py

    return h5py.File(source, "r")


def hdf5_arrays(file: Any) -> dict[str, LazyArray]:
    """Every dataset by path. Refuses a file in which anything points outside it."""
    import h5py

    links: list[tuple[str, Any]] = []
    file.visititems_links(lambda *link: links.append(link))
    for name, link in links:
        require(isinstance(link, h5py.HardLink), f"{name!r} is a link; links are never followed")
    arrays = {}
    for name, _ in links:
        if isinstance(item := file[name], h5py.Dataset):
            require(not (item.external or item.is_virtual), f"{name!r} is stored in another file")
            require(item.shape is not None, f"{name!r} is empty")
            limits.within(limits.TENSOR_VALUES, prod(item.chunks or ()), "values in a chunk")
            arrays[name] = LazyArray(item.shape, item.dtype, partial(_dataset, file, name))
    _check_size(arrays)
    return arrays


def _dataset(file: Any, name: str) -> Array:
    return np.asarray(file[name][()])


def _check_size(arrays: dict[str, LazyArray]) -> None:
    unpacked = sum(prod(array.shape) * array.dtype.itemsize for array in arrays.values())
    limits.within(limits.UNPACKED_BYTES, unpacked, "unpacked bytes")
