"""Put a file's arrays into the layers, in either of the two layouts that Keras has used."""

import re
from collections.abc import Iterator
from typing import Any

from nntr.errors import located, require
from nntr.trace.containers import Stored
from recorder.files.architecture import Part
from recorder.files.saved import Saved
from recorder.framework import keras

_NAMES = {"kernel", "recurrent_kernel", "bias", "gamma", "beta", "moving_mean", "moving_variance"}
_CONTAINERS = r"(?:layers|_layer_checkpoint_dependencies|_self_tracked_trackables)"


def load_weights(model: Part, saved: Saved) -> None:
    if saved.weight_names is not None:
        pairs = _by_position(model, saved.weight_names)
    else:
        # Files that were saved on Windows have backslashes in their paths.
        pairs = _by_class(model, {name.replace("\\", "/"): name for name in saved.arrays})
    for variable, name in pairs:
        _assign(variable, name, saved.arrays[name])


def _assign(variable: Any, name: str, array: Stored) -> None:
    role = re.sub(r"(_\d+)?(:0)?$", "", name.rpartition("/")[2])
    require(
        role == variable.name or role not in _NAMES, f"{name} is where {variable.name} should be"
    )
    fits = array.shape == tuple(variable.shape) and array.dtype.kind == "f"
    require(fits, f"{name} has shape {array.shape}, but the architecture needs {variable.shape}")
    variable.assign(array.read().astype("float32"))


def _by_position(model: Part, names: dict[str, list[str]]) -> Iterator[tuple[Any, str]]:
    """model.save("x.h5"): per layer, its trainable weights and then the others."""
    parts = {
        name: part
        for name, part in model.parts.items()
        if any(leaf.weights for leaf in part.leaves())
    }
    stored = {layer: listed for layer, listed in names.items() if listed}
    require(
        len(stored) == len(parts),
        f"holds weights for {len(stored)} layers, but the architecture has {len(parts)}",
    )
    # Layers are matched by name where the names agree, and else in order, as Keras does.
    for (name, part), listed in zip(
        parts.items(), map(stored.get, parts) if stored.keys() == parts.keys() else stored.values()
    ):
        variables = sorted(
            (w for leaf in part.leaves() for w in leaf.weights), key=lambda w: not w.trainable
        )
        with located(name):
            require(
                len(listed or ()) == len(variables),
                f"has {len(listed or ())} weights in the file, not {len(variables)}",
            )
        yield from zip(variables, listed or ())


def _by_class(model: Part, paths: dict[str, str]) -> Iterator[tuple[Any, str]]:
    """.keras and .weights.h5: folders named after each layer's class, numbered in layer order."""
    folders: dict[str, dict[int, dict[str, str]]] = {}
    for path, name in paths.items():
        if match := re.fullmatch(rf"{_CONTAINERS}/(\w+?)(?:_(\d+))?/(.+)", path):
            kind, number = match[1].replace("_", ""), int(match[2] or 0)
            folders.setdefault(kind, {}).setdefault(number, {})[match[3]] = name
    queues = {
        kind: [inside for _, inside in sorted(found.items())] for kind, found in folders.items()
    }
    for name, part in model.parts.items():
        if any(leaf.weights for leaf in part.leaves()):
            queue = queues.get("functional" if part.kind == "Model" else part.kind.lower())
            require(queue, f"holds no weights for {name}")
            inside = (queue or []).pop(0)
            if part.layer is None:
                yield from _by_class(part, inside)
            for variable, path in _paths(part.layer, "") if part.layer else ():
                require(path in inside, f"lacks {variable.name} of {name}")
                yield variable, inside[path]


def _paths(layer: Any, prefix: str) -> Iterator[tuple[Any, str]]:
    both_ways = isinstance(layer, keras.layers.Bidirectional)
    children = ("forward_layer", "backward_layer") if both_ways else ("cell", "layer")
    held = [child for child in children if hasattr(layer, child)]
    for child in held:
        yield from _paths(getattr(layer, child), f"{prefix}{child}/")
    if not held:
        yield from ((weight, f"{prefix}vars/{n}") for n, weight in enumerate(layer.weights))
