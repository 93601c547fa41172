"""A layer's saved arguments, as those of its `call` in the installed Keras."""

import inspect
from collections.abc import Callable
from typing import Any

from nntr.errors import require
from recorder.files.nodes import SavedCall, SavedConstant, SavedTensor, flattened
from recorder.files.stock import MERGES
from recorder.framework import KerasLayer, Tensor, keras

Lookup = Callable[[SavedTensor], Tensor]
_FIRST_ARGUMENTS = ("inputs", "sequences", "sequence")  # the versions disagree on its name
_SWITCHES = ("use_causal_mask", "return_attention_scores", "training")


def bind(kind: Any, call: SavedCall, lookup: Lookup) -> tuple[list[Tensor], dict[str, Any]]:
    """The tensors of the first argument, and the other arguments by name. None is left out."""
    names = list(inspect.signature(kind.call).parameters)[1:]
    require(len(call.arguments) <= len(names), "has too many positional arguments")
    saved = dict(zip(names, call.arguments))
    for key, value in call.keywords.items():
        name = names[0] if key in _FIRST_ARGUMENTS else key
        require(name not in saved, f"has the argument {key} twice")
        saved[name] = value
    keywords: dict[str, Any] = {}
    for name, value in saved.items():
        if all(item is None for item in flattened(value)):
            continue
        require(name in (*names, "training"), f"the argument {name} is not implemented")
        if name in _SWITCHES:
            require(value in (False, True), f"a tensor as the argument {name} is not implemented")
            keywords[name] = bool(value)
        else:
            keywords[name] = _tensors(value, lookup)
    require(names[0] in keywords, "has a call without an input")
    return keras.tree.flatten(keywords.pop(names[0])), keywords


def _tensors(value: Any, lookup: Lookup) -> Any:
    """Keras 2 saves a constant keyword as bare lists of numbers."""
    if value is None or isinstance(value, SavedTensor):
        return value and lookup(value)
    if isinstance(value, list) and not all(isinstance(x, int | float) for x in flattened(value)):
        return [_tensors(item, lookup) for item in value]
    return (value if isinstance(value, SavedConstant) else SavedConstant(value)).tensor()


def arranged(
    layer: KerasLayer, tensors: list[Tensor], keywords: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The positional arguments and the keywords, with each tensor where Keras 3 wants it."""
    keywords = dict(keywords)
    if type(layer).__name__ in MERGES or isinstance(layer, keras.layers.Attention):
        return [tensors], keywords
    if "mask" in keywords:
        keywords["mask"], *others = keras.tree.flatten(keywords["mask"])
        require(all(mask is None for mask in others), "several masks are not implemented")
    x, *states = tensors
    if isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional):
        states += _states(keywords.pop("initial_state", []), x)
        return [x], keywords | ({"initial_state": _by_cell(layer, states)} if states else {})
    if hasattr(layer, "state_size"):  # a cell
        return [x, states + keras.tree.flatten(keywords.pop("states", []))], keywords
    require(not states, "a second positional argument is not implemented")
    return [x, *([keywords.pop("value")] if "value" in keywords else [])], keywords


def _states(given: Any, x: Tensor) -> list[Tensor]:
    """A list of constant states from Keras 2 reads as one tensor, with an axis too many."""
    states: list[Tensor] = []
    for state in keras.tree.flatten(given):
        joined = len(state.shape) == len(x.shape) and not isinstance(state, keras.KerasTensor)
        states += keras.ops.unstack(state) if joined else [state]
    return states


def _by_cell(layer: KerasLayer, states: list[Tensor]) -> Any:
    """Stacked cells take their states in the structure of their `state_size`."""
    stacked = isinstance(getattr(layer, "cell", None), keras.layers.StackedRNNCells)
    return keras.tree.pack_sequence_as(layer.state_size, states) if stacked else states
