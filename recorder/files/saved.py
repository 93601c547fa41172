"""Open a .keras or HDF5 file: its description, its Keras version and its arrays. No TensorFlow."""

import io
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from nntr import limits
from nntr.errors import InputError, located, require
from nntr.trace import containers
from nntr.trace.containers import LazyArray

MALFORMED = (*containers.DAMAGED, AttributeError, IndexError, RecursionError)
# Those whose kernels we know the layout of. Only Theano's differs.
_BACKENDS = ("", "tensorflow", "jax", "torch", "numpy", "openvino", "cntk", "theano")


class Version(NamedTuple):
    major: int
    minor: int
    in_tensorflow: bool = False  # tf.keras called itself 2.x-tf
    patch: int = 0

    @property
    def number(self) -> tuple[int, int, int]:
        return self.major, self.minor, self.patch


class Saved(NamedTuple):
    architecture: dict[str, Any]
    training: dict[str, Any]  # what the model was compiled with, if that was saved
    version: Version
    arrays: dict[str, LazyArray]
    weight_names: dict[str, list[str]] | None  # by layer, in the layout of model.save("x.h5")
    backend: str = ""  # of an .h5 file


def open_saved(path: Path, architecture: Path | None) -> Saved:
    described = None
    if architecture:
        with located(architecture, *MALFORMED):
            limits.within(limits.TEXT_BYTES, architecture.stat().st_size, "bytes")
            described = _description(architecture.read_bytes())
    with located(path, *MALFORMED):
        require(not path.is_dir(), "is a folder; save the model as one .keras or .h5 file")
        start = containers.magic(path)
        require(start, "the file is empty")
        if start.startswith(containers.ZIP_MAGIC):
            saved = _from_zip(path, described)
        elif start == containers.HDF5_MAGIC:
            saved = _from_hdf5(containers.open_hdf5(path), described)
        else:
            raise InputError("is neither a .keras archive nor an HDF5 file")
        require(saved.version.major > 1, "is a Keras 1 file; load and save it with Keras 2.0 first")
        require(
            saved.architecture,
            "holds weights but no architecture; name its JSON with --architecture, or rebuild the "
            "model in a function and give FILE.py:function",
        )
    return saved


def _description(text: str | bytes) -> dict[str, Any]:
    limits.within(limits.TEXT_BYTES, len(text), "bytes of JSON")
    found = json.loads(text)
    if isinstance(found, str):  # json.dump(model.to_json(), file)
        found = json.loads(found)
    require(isinstance(found, dict) and "config" in found, "is no model description from Keras")
    return found


def _version(text: str | bytes | None, architecture: dict[str, Any]) -> Version:
    """The architecture's own version decides what its options mean."""
    text = architecture.get("keras_version") or text
    if not text:
        return Version(3, 0) if "module" in architecture else Version(2, 0)
    match = re.match(r"(\d+)\.(\d+)(?:\.(\d+))?(.*tf)?", _text(text))
    if not match:
        raise InputError(f"names no Keras version: {text!r}")
    return Version(int(match[1]), int(match[2]), bool(match[4]), int(match[3] or 0))


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _from_zip(path: Path, described: dict[str, Any] | None) -> Saved:
    archive = containers.open_zip(path)
    for member in ("config.json", "metadata.json", "model.weights.h5"):
        require(member in archive.namelist(), f"is no .keras file: it has no {member}")
        if member.endswith(".json"):
            limits.within(
                limits.TEXT_BYTES, archive.getinfo(member).file_size, f"bytes of {member}"
            )
    architecture = described or _description(archive.read("config.json"))
    version = _version(json.loads(archive.read("metadata.json")).get("keras_version"), architecture)
    weights = containers.open_hdf5(io.BytesIO(archive.read("model.weights.h5")))
    training = architecture.get("compile_config") or {}
    return Saved(architecture, training, version, containers.hdf5_arrays(weights), None)


def _from_hdf5(file: Any, described: dict[str, Any] | None) -> Saved:
    arrays, attributes = containers.hdf5_arrays(file), file.attrs
    architecture = described or {}
    if not described and "model_config" in attributes:
        architecture = _description(attributes["model_config"])
    training = architecture.get("compile_config") or {}
    if "training_config" in attributes:
        training = json.loads(attributes["training_config"])
    root = file.get("model_weights", file)
    names = None
    if "layer_names" in root.attrs:
        groups = {_text(layer): root[layer] for layer in root.attrs["layer_names"]}
        names = {
            layer: [f"{group.name[1:]}/{_text(name)}" for name in group.attrs["weight_names"]]
            for layer, group in groups.items()
        }
    version = _version(attributes.get("keras_version"), architecture)
    backend = _text(attributes.get("backend", ""))
    require(backend in _BACKENDS, f"was saved on the backend {backend!r}, which is not implemented")
    return Saved(architecture, training, version, arrays, names, backend)
