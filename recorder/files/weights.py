"""Put a file's arrays into the layers, in either of the two layouts that Keras has used."""

import re
from collections.abc import Iterable, Iterator
from itertools import combinations
from typing import Any

import numpy as np

from nntr.errors import InputError, located, require
from nntr.trace.containers import LazyArray
from recorder.files.architecture import Part
from recorder.files.saved import Saved
from recorder.framework import keras

Pairs = Iterator[tuple[Any, str]]  # a variable, and the name of its array in the file
_NAMES = {"kernel", "recurrent_kernel", "bias", "gamma", "beta", "moving_mean", "moving_variance"}
_CONTAINERS = r"(?:layers|_layer_checkpoint_dependencies|_self_tracked_trackables)"
# Arrays that a recording starts without: the state of the optimizer, metrics and random numbers.
_STATE = re.compile(
    rf"({_CONTAINERS}/\w+/)*(_?optimizer(_weights)?|\w*metrics\w*|_loss_tracker)/.*"
    r"|.*/(seed_generator|_random_generator)/vars/\d+"
)


def load_weights(model: Part, saved: Saved, notes: list[str]) -> None:
    # Files that were saved on Windows have backslashes in their paths.
    paths = {name.replace("\\", "/"): name for name in saved.arrays}
    if saved.weight_names is not None:
        pairs = list(_by_position(model, saved.weight_names, saved.version.major))
    else:
        pairs = list(_by_class(model, paths, set()))
    for variable, name in pairs:
        _assign(variable, name, saved.arrays[name])
    used = {name for _, name in pairs}
    for path, name in paths.items():
        if name not in used and not _STATE.fullmatch(path):
            raise InputError(f"holds the array {name!r}, which belongs to no layer's weights")
    layers = _distinct(leaf for leaf in model.leaves() if leaf.weights)
    if saved.backend == "theano":
        _flip_kernels(layers, notes)
    _note_copies(layers, notes)


def _assign(variable: Any, name: str, array: LazyArray) -> None:
    role = re.sub(r"(_\d+)?(:0)?$", "", name.rpartition("/")[2])
    require(
        role == variable.name or role not in _NAMES, f"{name} is where {variable.name} should be"
    )
    require(array.dtype.kind == "f", f"{name} holds {array.dtype}: quantized weights are refused")
    require(
        array.shape == tuple(variable.shape),
        f"{name} has shape {array.shape}, but the architecture needs {variable.shape}",
    )
    variable.assign(array.read().astype("float32"))


def _distinct(objects: Iterable[Any]) -> list[Any]:
    return list({id(each): each for each in objects}.values())


def _flip_kernels(layers: list[Any], notes: list[str]) -> None:
    """Theano convolves where the others correlate, so Keras 2 reverses its kernels on loading."""
    for layer in layers:
        if isinstance(layer, keras.layers.Conv1D | keras.layers.Conv2D):
            centred = all(size % 2 for size in layer.kernel_size) and max(layer.strides) == 1
            require(
                layer.padding != "same" or centred,
                f"{layer.name}: Theano's uneven `same` padding is not implemented",
            )
            layer.kernel.assign(np.flip(layer.kernel.numpy(), tuple(range(layer.rank))))
            notes.append(f"{layer.name}: the kernel is reversed, because Theano saved it.")


def _note_copies(layers: list[Any], notes: list[str]) -> None:
    """An .h5 file may list a layer in two models without saying that they share it."""
    for one, other in combinations(layers, 2):
        namesakes = one.name == other.name and one.trainable
        if namesakes and all(map(np.array_equal, one.get_weights(), other.get_weights())):
            notes.append(
                f"{one.name} is in two models, and the file does not say that they share it. "
                "It trains as two layers, as it does once Keras has loaded the file."
            )


def _by_position(model: Part, names: dict[str, list[str]], major: int) -> Pairs:
    """model.save("x.h5"): a list of arrays for each layer or nested model."""
    parts = {name: part for name, part in model.parts.items() if _variables(part)}
    stored = {layer: listed for layer, listed in names.items() if listed}
    require(
        len(stored) == len(parts),
        f"holds weights for {len(stored)} layers, but the architecture has {len(parts)}",
    )
    # Layers are matched by name where the names agree, and else in order, as Keras does.
    by_name = stored.keys() == parts.keys()
    for (name, part), group in zip(parts.items(), parts if by_name else stored):
        variables = _keras2_order(part) if major == 2 else _keras3_order(part)
        listed = stored[group]
        with located(name):
            require(
                len(listed) >= len(variables) or not _has_namesakes(part),
                "a layer that two models share is not implemented, unless the file marks it so",
            )
            require(
                len(listed) == len(variables),
                f"has {len(listed)} weights in the file, not {len(variables)}",
            )
            _require_own_arrays(part, variables, [x.partition(f"{group}/")[2] for x in listed])
        yield from zip(variables, listed)


def _has_namesakes(part: Part) -> bool:
    layers = _distinct(part.leaves())
    return len({layer.name for layer in layers}) < len(layers)


def _variables(part: Part) -> list[Any]:
    return _distinct(weight for leaf in part.leaves() for weight in leaf.weights)


def _keras3_order(part: Part) -> list[Any]:
    """The trainable weights come first. A frozen model has none, whatever its layers say."""
    return sorted(_variables(part), key=lambda weight: part.trainable and not weight.trainable)


def _keras2_order(part: Part) -> list[Any]:
    trainable, others = _keras2_lists(part)
    return _distinct(trainable + others)


def _keras2_lists(part: Part) -> tuple[list[Any], list[Any]]:
    """The trainable weights, and the others. A frozen model moves the first to the second."""
    if part.layer is not None:
        return part.layer.trainable_weights, part.layer.non_trainable_weights
    lists = [_keras2_lists(inner) for inner in part.parts.values()]
    trainable = [weight for each, _ in lists for weight in each]
    others = [weight for _, each in lists for weight in each]
    return (trainable, others) if part.trainable else ([], trainable + others)


def _require_own_arrays(part: Part, variables: list[Any], paths: list[str]) -> None:
    """The order rests on flags that not every version saves, so hold it to the arrays' names."""
    owners = {id(weight): leaf.name for leaf in part.leaves() for weight in leaf.weights}
    for variable, path in zip(variables, paths):
        named, owner = set(path.split("/")[:-1]) & set(owners.values()), owners[id(variable)]
        require(
            owner in named or not named,
            f"the order of its weights is unclear: {path} is where one of {owner} should be",
        )


def _by_class(model: Part, paths: dict[str, str], loaded: set[int]) -> Pairs:
    """.keras and .weights.h5: folders named after each layer's class, numbered in layer order.

    A layer that two models share is stored with the first. `loaded` holds the variables so far.
    """
    folders: dict[str, dict[int, dict[str, str]]] = {}
    for path, name in paths.items():
        match = re.fullmatch(rf"{_CONTAINERS}/(\w+?)(?:_(\d+))?/(.+)", path)
        if match and not _STATE.fullmatch(path):
            kind, number = match[1].replace("_", ""), int(match[2] or 0)
            folders.setdefault(kind, {}).setdefault(number, {})[match[3]] = name
    queues = {
        kind: [inside for _, inside in sorted(found.items())] for kind, found in folders.items()
    }
    for name, part in model.parts.items():
        if loaded.issuperset(map(id, _variables(part))):
            continue
        queue = queues.get("functional" if part.kind == "Model" else part.kind.lower(), [])
        require(queue, f"holds no weights for {name}; is a layer shared between two models?")
        inside = queue.pop(0)
        if part.layer is None:
            yield from _by_class(part, inside, loaded)
            continue
        for variable, path in _paths(part.layer, ""):
            require(path in inside, f"lacks {variable.name} of {name}")
            loaded.add(id(variable))
            yield variable, inside[path]


def _paths(layer: Any, prefix: str) -> Pairs:
    both_ways = isinstance(layer, keras.layers.Bidirectional)
    children = ("forward_layer", "backward_layer") if both_ways else ("cell", "layer")
    held = [child for child in children if hasattr(layer, child)]
    for child in held:
        yield from _paths(getattr(layer, child), f"{prefix}{child}/")
    if not held:
        yield from ((weight, f"{prefix}vars/{n}") for n, weight in enumerate(layer.weights))
