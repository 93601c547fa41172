"""Put a file's arrays into the layers, in either of the two layouts that Keras has used."""

import re
from collections.abc import Iterable, Iterator
from itertools import combinations
from typing import Any

import numpy as np

from nntr.errors import InputError, located, require
from nntr.trace.containers import LazyArray
from recorder.files import cudnn
from recorder.files.architecture import Part
from recorder.files.saved import Saved
from recorder.files.stock import inner_layers, with_inner_layers
from recorder.files.theano import flip_kernels
from recorder.framework import keras

# A variable, and the name of its array in the file. None takes an array of a branch for a loss.
Pairs = Iterator[tuple[Any, str]]
_NAMES = {"kernel", "recurrent_kernel", "bias", "gamma", "beta", "moving_mean", "moving_variance"}
# An attention layer's projections: the folder of each in a .keras file, by its name.
_PROJECTIONS = {name: f"{name}_dense" for name in ("query", "key", "value", "gate")}
_PROJECTIONS["attention_output"] = "output_dense"
_CELL_FOLDERS = {"LSTMCell": "lstm_cell", "GRUCell": "gru_cell", "SimpleRNNCell": "simple_rnn_cell"}
_ATTENTION = (keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention)
_CONTAINERS = r"(?:layers|_layer_checkpoint_dependencies|_self_tracked_trackables)"
# Arrays that a recording starts without: the state of the optimizer, metrics and random numbers.
_STATE = re.compile(
    rf"({_CONTAINERS}/\w+/)*(_?optimizer(_weights)?|\w*metrics\w*|_loss_tracker)/.*"
    r"|.*/(seed_generator|_random_generator)/vars/\d+|.*/StateVar:0"
)


def load_weights(model: Part, saved: Saved, notes: list[str]) -> None:
    # Files that were saved on Windows have backslashes in their paths.
    paths = {name.replace("\\", "/"): name for name in saved.arrays}
    if saved.weight_names is not None:
        pairs = list(_by_position(model, saved.weight_names, saved.version.major))
    else:
        pairs = list(_by_class(model, paths, set()))
    layers = _distinct(inner for leaf in model.leaves() for inner in with_inner_layers(leaf))
    conversions = _cudnn_conversions(layers, pairs, saved, notes)
    for variable, name in pairs:
        if variable is not None:
            _assign(variable, name, saved.arrays[name], conversions.get(id(variable)))
    used = {name for _, name in pairs}
    for path, name in paths.items():
        if name not in used and not _STATE.fullmatch(path):
            raise InputError(f"holds the array {name!r}, which belongs to no layer's weights")
    if saved.backend == "theano":
        flip_kernels(layers, notes)
    for layer in layers:
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()  # it computes with copies of its weights


def _cudnn_conversions(
    layers: list[Any], pairs: list[tuple[Any, str]], saved: Saved, notes: list[str]
) -> dict[int, cudnn.Conversion]:
    """By the id of each variable whose array is in cuDNN's layout."""
    shapes = {id(variable): saved.arrays[name].shape for variable, name in pairs}
    found: dict[int, cudnn.Conversion] = {}
    for layer in layers if saved.version.major == 2 else ():
        cell = getattr(layer, "cell", None)
        if cudnn.is_cudnn_bias(cell, shapes.get(id(getattr(cell, "bias", None)), ())):
            found |= {id(variable): convert for variable, convert in cudnn.conversions(cell)}
            notes.append(f"{layer.name}: the weights are converted from cuDNN's layout to Keras's.")
    return found


def _assign(variable: Any, name: str, array: LazyArray, convert: cudnn.Conversion | None) -> None:
    role = re.sub(r"(_\d+)?(:0)?$", "", name.rpartition("/")[2])
    require(
        role == variable.name or role not in _NAMES, f"{name} is where {variable.name} should be"
    )
    projection, stored_in = _folder(variable.path), _folder(name)
    require(
        projection == stored_in or not {projection, stored_in} <= _PROJECTIONS.keys(),
        f"{name} is where a weight of {projection} should be",
    )
    kinds = "f" if "float" in variable.dtype else "iuf"  # Normalization counts its samples
    require(array.dtype.kind in kinds, f"{name} holds {array.dtype}: quantized weights are refused")
    flat_biases = convert and variable.name == "bias"
    require(
        array.shape == tuple(variable.shape) or flat_biases,
        f"{name} has shape {array.shape}, but the architecture needs {variable.shape}",
    )
    values = array.read().astype(variable.dtype)
    variable.assign(convert(values) if convert else values)


def _folder(path: str) -> str:
    """The innermost one."""
    return path.rpartition("/")[0].rpartition("/")[2]


def _distinct(objects: Iterable[Any]) -> list[Any]:
    return list({id(each): each for each in objects}.values())


def note_copies(model: Part, notes: list[str]) -> None:
    """An .h5 file may list a layer in two models without saying that they share it."""
    layers = _distinct(leaf for leaf in model.leaves() if leaf.weights)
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
    stored = {}
    for layer, arrays in names.items():
        of_branches = [name for name in arrays if _is_of_branch(model, layer, name)]
        yield from ((None, name) for name in of_branches)
        if kept := [x for x in arrays if x not in of_branches and not x.endswith("/StateVar:0")]:
            stored[layer] = kept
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


def _is_of_branch(model: Part, group: str, path: str) -> bool:
    """Whether the array is a weight of a layer that feeds only a loss or a metric."""
    if group not in model.parts:
        return any(group == name for name, _ in model.listed)
    return any(
        name not in inner.parts and name in path.split("/")[:-1]
        for inner in model.parts[group].models()
        for name, _ in inner.listed
    )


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
    lists = [_keras2_lists(inner) for inner in part.inner()]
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
    with_weights = _branches_with_weights(model, queues)
    for name, kind in model.listed:
        if name in with_weights:
            yield from ((None, array) for array in queues[_folder_kind(kind)].pop(0).values())
        part = model.parts.get(name)
        if part is None or loaded.issuperset(map(id, _variables(part))):
            continue
        queue = queues.get(_folder_kind(part.kind), [])
        require(queue, f"holds no weights for {name}; is a layer shared between two models?")
        yield from _in_folder(part, queue.pop(0), loaded)


def _folder_kind(class_name: str) -> str:
    """The folders' name for the class, without its underscores and its number."""
    renamed = {"Model": "Functional", "GroupQueryAttention": "GroupedQueryAttention"}
    return renamed.get(class_name, class_name).rpartition(">")[2].replace("_", "").lower()


def _branches_with_weights(model: Part, queues: dict[str, list[dict[str, str]]]) -> set[str]:
    """Of the layers that feed only a loss or a metric, those that have a folder."""
    by_kind: dict[str, list[str]] = {}
    for name, kind in model.listed:
        if name not in model.parts:
            by_kind.setdefault(_folder_kind(kind), []).append(name)
    needed = [_folder_kind(part.kind) for part in model.parts.values() if _variables(part)]
    found: set[str] = set()
    for kind, names in by_kind.items():
        if spare := max(len(queues.get(kind, ())) - needed.count(kind), 0):
            require(spare == len(names), f"it is unclear which weights are those of {names[0]}")
            found.update(names)
    return found


def _in_folder(part: Part, inside: dict[str, str], loaded: set[int]) -> Pairs:
    if part.wrapped:
        wrapped = {path.removeprefix("layer/"): name for path, name in inside.items()}
        yield from _in_folder(part.wrapped, wrapped, loaded)
    elif part.layer is None:
        yield from _by_class(part, inside, loaded)
    else:
        # Some versions name an attention layer's folders after its private attributes.
        inside = {re.sub(r"(^|/)_", r"\1", path): name for path, name in inside.items()}
        for variable, path in _paths(part.layer, ""):
            require(path in inside, f"lacks {variable.name} of {part.name}")
            loaded.add(id(variable))
            yield variable, inside[path]


def _paths(layer: Any, prefix: str) -> Pairs:
    if isinstance(layer, _ATTENTION):
        for weight in layer.weights:
            number = ("kernel", "bias").index(weight.name)
            yield weight, f"{prefix}{_PROJECTIONS[_folder(weight.path)]}/vars/{number}"
    elif inner := inner_layers(layer):
        for folder, child in zip(_inner_folders(layer), inner):
            yield from _paths(child, f"{prefix}{folder}/")
    else:
        yield from ((weight, f"{prefix}vars/{n}") for n, weight in enumerate(layer.weights))


def _inner_folders(layer: Any) -> list[str]:
    if isinstance(layer, keras.layers.Bidirectional):
        return ["forward_layer", "backward_layer"]
    if not isinstance(layer, keras.layers.StackedRNNCells):
        return ["cell" if hasattr(layer, "cell") else "layer"]
    kinds = [_CELL_FOLDERS.get(type(cell).__name__) for cell in layer.cells]
    numbers = [kinds[:n].count(kind) for n, kind in enumerate(kinds)]
    return [f"cells/{kind}_{n}" if n else f"cells/{kind}" for kind, n in zip(kinds, numbers)]
