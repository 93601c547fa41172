"""Run the model in Keras itself, and watch what each of its layers gives.

This is how an inference golden gets the outputs of layers that we cannot translate.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from nntr.errors import InputError, require
from nntr.trace.base import Array
from recorder.calls import Call, FlatModel
from recorder.framework import Tensor, keras, tf
from recorder.keras_private import layers_within, mask_of

NUDGE = 4 * 2.0**-23  # of each weight, and of each watched layer's input


class Seen(NamedTuple):
    """One call of the model. Tensors go by their numbers in the flat model."""

    values: dict[int, Array]
    masked: set[int]
    remembering: set[int]  # the ids of the layers that keep a state from call to call


class _LayerCall(NamedTuple):
    given: list[Array]
    made: list[Tensor]


def observe(flat: FlatModel, calls: list[list[Array]], seed: int | None = None) -> list[Seen]:
    """Successive calls, from a zero state. With a seed, the model is nudged by rounding's worth.

    The model's weights and state are put back afterwards.
    """
    random = None if seed is None else np.random.default_rng(seed)
    layers = list({id(call.operation): call.operation for call in flat.calls}.values())
    with _restoring(layers) as (weights, states):
        for state in states:
            state.assign(tf.zeros_like(state))
        for weight in weights:
            weight.assign(_nudged(weight.value, random))
        return [_one_call(flat, layers, inputs, random) for inputs in calls]


def _one_call(flat: FlatModel, layers: list[Any], inputs: list[Array], random: Any) -> Seen:
    fed = [
        tf.cast(x, source.dtype) if source.whole_numbers else tf.constant(x)
        for source, x in zip(flat.sources, inputs)
    ]
    before = [_values_of_weights(layer) for layer in layers]
    with _watching(layers, random) as log:
        try:
            flat.run(fed)
        except Exception as error:  # it may be the user's own code
            said = " ".join(str(error).split())[:300]
            raise InputError(
                f"running it in Keras raised {type(error).__name__}: {said}"
            ) from error
    seen = Seen({source.tensor: x for source, x in zip(flat.sources, inputs)}, set(), set())
    for layer, weights in zip(layers, before):
        if stateful_loops(layer) or weights != _values_of_weights(layer):
            seen.remembering.add(id(layer))
    for call in flat.calls:
        made = _made_by(call, log[id(call.operation)], seen)
        require(
            len(made) == len(call.outputs), f"{call.layer.name}: its outputs cannot be recorded"
        )
        for number, tensor in zip(call.outputs, made):
            seen.values[number] = np.asarray(tensor).astype(np.float32)
            if mask_of(tensor) is not None:
                seen.masked.add(number)
    return seen


def _values_of_weights(layer: Any) -> list[bytes]:
    """Of those in which a layer of the user's may keep a state."""
    return [weight.numpy().tobytes() for weight in getattr(layer, "non_trainable_weights", ())]


def stateful_loops(layer: Any) -> list[Any]:
    loops = [inner for inner in layers_within(layer) if isinstance(inner, keras.layers.RNN)]
    return [loop for loop in loops if loop.stateful]


def _made_by(call: Call, logged: list[_LayerCall], seen: Seen) -> list[Tensor]:
    """A shared layer is called several times, and Keras's order of them need not be ours."""

    def agreement(each: _LayerCall) -> int:
        return sum(map(np.array_equal, each.given, [seen.values[n] for n in call.inputs]))

    return max(logged, key=agreement).made if logged else []


@contextmanager
def _watching(layers: list[Any], random: Any) -> Iterator[dict[int, list[_LayerCall]]]:
    log: dict[int, list[_LayerCall]] = {id(layer): [] for layer in layers}

    def watched(layer: Any) -> Any:
        compute = layer.call

        def call(*args: Any, **kwargs: Any) -> Any:
            given = [np.asarray(x) for x in _tensors([args, list(kwargs.values())])]
            # A layer without weights shows its rounding only if its input moves.
            if random is not None and not getattr(layer, "weights", None) and not _compares(layer):
                args = keras.tree.map_structure(lambda x: _nudged(x, random), args)
            made = compute(*args, **kwargs)
            log[id(layer)].append(_LayerCall(given, _tensors(made)))
            return made

        return call

    for layer in layers:
        vars(layer)["call"] = watched(layer)
    try:
        yield log
    finally:
        for layer in layers:
            del vars(layer)["call"]


def _compares(layer: Any) -> bool:
    """A nudged padding value would no longer be padding."""
    return isinstance(layer, keras.layers.Masking)


def _tensors(nested: Any) -> list[Tensor]:
    return [x for x in keras.tree.flatten(nested) if tf.is_tensor(x)]


def _nudged(x: Any, random: Any) -> Any:
    """Whole numbers stay as they are, since they may be indices or be compared."""
    if random is None or not tf.is_tensor(x) or x.dtype != tf.float32 or mask_of(x) is not None:
        return x
    values = np.asarray(x)
    moved = values * (1 + NUDGE * random.uniform(-1, 1, values.shape)).astype(np.float32)
    return tf.constant(np.where(values % 1, moved, values))


@contextmanager
def _restoring(layers: list[Any]) -> Iterator[tuple[list[Any], list[Any]]]:
    """Yields the layers' weights, and the state of the stateful ones."""
    loops = [loop for layer in layers for loop in stateful_loops(layer)]
    states = [state for loop in loops for state in keras.tree.flatten(loop.states or [])]
    weights = {id(w): w for layer in layers for w in getattr(layer, "weights", ())}
    before = [(variable, variable.numpy()) for variable in (*weights.values(), *states)]
    try:
        yield list(weights.values()), states
    finally:
        for variable, value in before:
            variable.assign(value)
