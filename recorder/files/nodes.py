"""The saved calls of a layer, which Keras names its inbound nodes, in either version's spelling."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nntr.errors import InputError, require
from recorder.calls import TENSOR_KEYWORDS
from recorder.files.description import label, plain, unknown_keys
from recorder.framework import Tensor, keras

_CONSTANT_DTYPES = ("float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool")


class SavedTensor(NamedTuple):
    """A tensor: one output of one call of a layer."""

    layer: str
    call: int
    output: int


@dataclass(frozen=True)
class SavedConstant:
    """A tensor whose numbers are in the description."""

    value: Any
    dtype: str = ""  # Keras 2 saves none

    def tensor(self) -> Tensor:
        numbers = all(isinstance(item, int | float) for item in flattened(self.value))
        require(numbers, f"the argument {label(self.value)} is not implemented")
        array = np.array(self.value)
        dtype = self.dtype or {"b": "bool", "i": "int32"}.get(array.dtype.kind, "float32")
        require(dtype in _CONSTANT_DTYPES, f"a constant of {label(dtype)} is not implemented")
        return keras.ops.convert_to_tensor(array.astype(dtype))


class SavedCall(NamedTuple):
    """Each tensor among the arguments is a SavedTensor or a SavedConstant. All else is as saved."""

    arguments: list[Any]
    keywords: dict[str, Any]

    def tensors(self) -> Iterator[SavedTensor]:
        return saved_tensors([self.arguments, self.keywords])


class LayerCall(NamedTuple):
    """The arguments that a nested model may have, or a layer in a training golden."""

    inputs: list[SavedTensor]  # x, then any states
    names: list[str]  # of the inputs, if they came as a dict
    masks: list[SavedTensor | None]  # one for each of the first inputs
    training: bool | None


def saved_call(node: Any) -> SavedCall:
    if isinstance(node, dict) and isinstance(node.get("kwargs"), dict):
        for key in unknown_keys(node, ("args", "kwargs")):
            raise InputError(key)
        return SavedCall(parsed(node["args"]), _parsed_values(node["kwargs"]))
    # Keras 2 has the first argument alone, and repeats the keywords after each tensor in it.
    repeated = list(_repeated_keywords(node))
    require(all(each == repeated[0] for each in repeated), "arguments that differ by input")
    return SavedCall([parsed(node)], _parsed_values(repeated[0]))


def _is_keras2_tensor(value: Any) -> bool:
    """[layer, call, output], and then perhaps the keywords. A constant stands for the output."""
    listed = isinstance(value, list) and len(value) in (3, 4)
    return listed and isinstance(value[0], str) and isinstance(value[1], int)


def _repeated_keywords(value: Any) -> Iterator[dict[str, Any]]:
    value = plain(value)
    if _is_keras2_tensor(value):
        yield dict(value[3]) if value[3:] else {}
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _repeated_keywords(item)


def parsed(value: Any) -> Any:
    """A piece of JSON, with a SavedTensor for each tensor that it names."""
    value = plain(value)
    if _is_keras2_tensor(value):
        constant = value[0] == "_CONSTANT_VALUE"
        return SavedConstant(value[2]) if constant else SavedTensor(*value[:3])
    if isinstance(value, dict) and value.get("class_name") in ("__tensor__", "__numpy__"):
        return SavedConstant(value["config"]["value"], value["config"]["dtype"])
    if isinstance(value, dict) and value.get("class_name") == "__keras_tensor__":
        return SavedTensor(*plain(value["config"]["keras_history"]))
    if isinstance(value, dict) and "class_name" not in value:
        return _parsed_values(value)
    return [parsed(item) for item in value] if isinstance(value, list) else value


def _parsed_values(saved: dict[str, Any]) -> dict[str, Any]:
    return {key: parsed(value) for key, value in saved.items()}


def flattened(value: Any) -> Iterator[Any]:
    """In Keras's order, which is that of a dict's keys."""
    if isinstance(value, dict) and "class_name" not in value:
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list):
        for item in value:
            yield from flattened(item)
    else:
        yield value


def saved_tensors(value: Any) -> Iterator[SavedTensor]:
    return (item for item in flattened(value) if isinstance(item, SavedTensor))


def layer_call(call: SavedCall) -> LayerCall:
    """Raises InputError with the argument that a golden cannot express."""
    keywords = dict(call.keywords)
    require(len(call.arguments) <= 2, "a third positional argument")
    named = [keywords.pop(name) for name in TENSOR_KEYWORDS if name in keywords]
    given = [argument for argument in call.arguments + named if argument is not None]
    inputs = list(flattened(given))
    require(all(isinstance(x, SavedTensor) for x in inputs), "a call on a constant")
    masks = list(flattened(keywords.pop("mask", None)))
    require(all(isinstance(mask, SavedTensor | None) for mask in masks), "a constant mask")
    require(not any(masks[len(inputs) :]), "more masks than inputs")
    training = keywords.pop("training", None)
    require(training in (None, False, True), "a tensor as the argument training")
    if keywords.get("constants") is None:
        keywords.pop("constants", None)
    require(not keywords, ", ".join(f"the argument {name}" for name in keywords))
    names = sorted(given[0]) if isinstance(given[0], dict) else []
    return LayerCall(inputs, names, masks, None if training is None else bool(training))
