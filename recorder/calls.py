"""A Keras model as a flat list of layer calls, with nested models opened up."""

import inspect
from collections.abc import Callable
from functools import partial, reduce
from itertools import count
from typing import Any, NamedTuple

from nntr.errors import InputError, require
from recorder.framework import KerasLayer, keras
from recorder.keras_private import KerasNode, mask_of, node_of, operation_of
from recorder.masks import read_mask
from recorder.operators import as_layer
from recorder.ordering import in_running_order

TENSOR_KEYWORDS = ("inputs", "sequences", "initial_state", "states", "state")
_NESTED_MASK = "the argument mask of a nested model"


class Call(NamedTuple):
    operation: Any  # what Keras calls
    layer: KerasLayer  # the same, or a layer that stands for +, - or *
    inputs: list[int]  # tensors by number: x, then any states
    outputs: list[int]
    keywords: dict[str, Any]  # those that are no inputs; a mask is a GivenMask
    problems: tuple[str, ...] = ()  # what no translation can take: a constant, or a strange mask


class Source(NamedTuple):
    """A model input."""

    name: str
    shape: tuple[int | None, ...]
    tensor: int
    dtype: str

    @property
    def whole_numbers(self) -> bool:
        return "int" in self.dtype or self.dtype == "bool"


class FlatModel:
    """Calls are in an order that can be run. Only `run` calls the caller's layers."""

    def __init__(self, inputs: list[Any]) -> None:
        self._numbers = count()
        self.sources = [
            Source(operation_of(x).name, tuple(x.shape), next(self._numbers), x.dtype)
            for x in inputs
        ]
        self.calls: list[Call] = []
        self.outputs: list[int] = []
        self.masks: set[int] = set()  # the tensors that some call is given as a mask
        self.input_names = [source.name for source in self.sources]
        self.output_names: list[str] = []
        self.run: Callable[[list[Any]], object]  # calls the model itself on real tensors

    def consumers(self, tensor: int) -> list[KerasLayer]:
        return [call.layer for call in self.calls if tensor in call.inputs]

    def chain(
        self, layers: list[KerasLayer], tensors: list[int], keywords: dict[str, Any]
    ) -> list[int]:
        for layer in layers:
            tensors = self._call(layer, tensors, 1, keywords)
        return tensors

    def graph(
        self, inputs: list[Any], outputs: list[Any], tensors: list[int], keywords: dict[str, Any]
    ) -> list[int]:
        numbers = {id(x): number for x, number in zip(inputs, tensors)}
        for node in _nodes(outputs, set(numbers)):
            arguments, others, problems = _split_arguments(node)
            given = [numbers[id(x)] for x in arguments]
            masks = keras.tree.flatten([v for name, v in others.items() if name.endswith("mask")])
            self.masks.update(numbers[id(mask)] for mask in masks if id(mask) in numbers)
            if "mask" in others:
                try:
                    require(not isinstance(node.operation, keras.Model), _NESTED_MASK)
                    others["mask"] = read_mask(others["mask"], numbers)
                except InputError as error:
                    problems.append(str(error))
            if problems:  # even a nested model is then one call, which is not opened up
                made = [next(self._numbers) for _ in node.outputs]
                whole = node.operation
                self.calls.append(Call(whole, whole, given, made, others, tuple(problems)))
            else:
                made = self._call(node.operation, given, len(node.outputs), keywords | others)
            numbers |= {id(y): number for y, number in zip(node.outputs, made)}
        return [numbers[id(y)] for y in outputs]

    def _call(
        self, layer: KerasLayer, tensors: list[int], outputs: int, keywords: dict[str, Any]
    ) -> list[int]:
        if type(layer) is keras.Sequential:
            return self.chain(layer.layers, tensors, keywords)
        if _is_functional(layer):
            return self.graph(layer.inputs, layer.outputs, tensors, keywords)
        self.calls.append(
            Call(
                layer,
                as_layer(layer),
                tensors,
                [next(self._numbers) for _ in range(outputs)],
                keywords,
            )
        )
        return self.calls[-1].outputs


def _is_functional(layer: KerasLayer) -> bool:
    return isinstance(layer, keras.Function) and type(layer).__module__.startswith("keras.")


def _split_arguments(node: KerasNode) -> tuple[list[Any], dict[str, Any], list[str]]:
    """A call's tensors, other keywords and problems. A mask that Keras passed is left out."""
    positional = dict(zip(inspect.signature(node.operation.call).parameters, node.args))
    named = {name: positional[name] for name in ("mask", "training") if name in positional}
    keywords = named | node.kwargs
    keywords = {k: v for k, v in keywords.items() if keras.tree.flatten(v) != [None]}
    given = [x for x in node.args if not any(x is value for value in named.values())]
    given += [keywords.pop(name) for name in TENSOR_KEYWORDS if name in keywords]
    if given and isinstance(given[0], dict) and _is_functional(node.operation):
        given[0] = [given[0][name] for name in _names(node.operation.input)]
    tensors = [x for x in keras.tree.flatten(given) if x is not None]
    problems = [] if all(map(_is_symbolic, tensors)) else ["it is called on a constant"]
    # Such as an attention's `value`. Only an opaque layer has them.
    tensors += keras.tree.flatten([v for name, v in keywords.items() if not name.endswith("mask")])
    tensors = list(filter(_is_symbolic, tensors))
    own_masks = {id(mask_of(x)) for x in tensors} | {id(None)}
    if all(id(mask) in own_masks for mask in keras.tree.flatten(keywords.get("mask"))):
        keywords.pop("mask", None)
    return tensors, keywords, problems


def _is_symbolic(value: Any) -> bool:
    return isinstance(value, keras.KerasTensor)


def _nodes(outputs: list[Any], known: set[int]) -> list[KerasNode]:
    """Keras's nodes, each after those that feed it. `known` holds the ids of the inputs.

    They are listed depth first from the outputs, so one branch is finished before the next begins.
    """

    def makers(tensors: list[Any]) -> list[KerasNode]:
        return [_maker(x) for x in tensors if id(x) not in known]

    nodes: dict[int, KerasNode] = {}
    needs: dict[int, list[int]] = {}
    unvisited = makers(outputs)[::-1]
    while unvisited:
        node = unvisited.pop()
        if node.key not in nodes:
            feeders = makers(_split_arguments(node)[0])
            nodes[node.key], needs[node.key] = node, [feeder.key for feeder in feeders]
            unvisited += reversed(feeders)
    return [nodes[key] for key in in_running_order(needs)]


def _maker(tensor: Any) -> KerasNode:
    is_input = isinstance(operation_of(tensor), keras.layers.InputLayer)
    require(not is_input, f"{tensor.name} is not among the inputs")
    return node_of(tensor)


def flatten(model: Any, inputs: Any, outputs: Any, input_shape: Any, training: bool) -> FlatModel:
    if model is None:
        require(inputs is not None and outputs is not None, "give a model, or inputs and outputs")
    else:
        require(inputs is None and outputs is None, "give a model or inputs and outputs, not both")
    if training and isinstance(model, keras.Model) and not model.trainable:
        unfrozen = any(weight.trainable for weight in model.weights)
        require(not unfrozen, "the model is frozen but not all its layers, so Keras trains none")
    subclassed = isinstance(model, keras.Model) and not _is_functional(model)
    if subclassed and type(model) is not keras.Sequential and not training:
        model = [model]  # one opaque layer
    if isinstance(model, list | tuple) or type(model) is keras.Sequential:
        source, layers = _chain_of(model, input_shape)
        flat = FlatModel([source])
        flat.outputs = flat.chain(layers, [0], {})
        flat.output_names = [layers[-1].name]
        flat.run = lambda xs: reduce(lambda x, layer: layer(x), layers, xs[0])
        return flat
    if model is not None:
        require(
            _is_functional(model), f"{type(model).__name__} is no Sequential or functional model"
        )
        inputs, outputs = model.input, model.output
    sources = keras.tree.flatten(inputs)
    flat = FlatModel(sources)
    flat.outputs = flat.graph(sources, keras.tree.flatten(outputs), list(range(len(sources))), {})
    flat.input_names, flat.output_names = _names(inputs), _names(outputs)
    flat.run = partial(_run_graph, sources, keras.tree.flatten(outputs))
    return flat


def _run_graph(inputs: list[Any], outputs: list[Any], xs: list[Any]) -> object:
    return keras.Model(inputs, outputs)(xs, training=False)


def _names(tensors: Any) -> list[str]:
    """What losses and data call a model's inputs or outputs: their keys, or else their layers."""
    flat = keras.tree.flatten(tensors)
    if isinstance(tensors, dict) and len(tensors) == len(flat):
        keys = {id(tensor): key for key, tensor in tensors.items()}
        return [keys[id(tensor)] for tensor in flat]
    return [operation_of(tensor).name for tensor in flat]


def _chain_of(model: Any, input_shape: Any) -> tuple[Any, list[KerasLayer]]:
    listed = isinstance(model, list | tuple)
    layers = list(model) if listed else model.layers
    if layers and isinstance(layers[0], keras.KerasTensor | keras.layers.InputLayer):
        first = layers.pop(0)
        source = first if isinstance(first, keras.KerasTensor) else first.output
    elif not listed and model.built:
        [source] = model.inputs
    else:
        require(input_shape, "the model must start with keras.Input, or be given an input_shape")
        source = keras.Input(batch_shape=input_shape, name="input")
    require(layers, "the model has no layer")
    return source, layers
