"""From a model and the options of `record()` to a plan, its INI, its weights and its batch."""

import os
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from nntr import limits
from nntr.errors import located, require
from nntr.spec.graph import Graph
from nntr.spec.ini_reader import parse_ini
from nntr.spec.ini_writer import format_ini
from nntr.spec.model import Model, Settings
from nntr.trace.base import Array
from recorder.calls import FlatModel
from recorder.framework import keras
from recorder.run import data
from recorder.run.batches import read_batch
from recorder.run.shapes import input_shapes
from recorder.translate.context import Context, Dialect, keras_errors
from recorder.translate.losses import Choice, add_loss, choose, per_output
from recorder.translate.model import (
    check_support,
    drop_unused,
    sections,
    translate_layers,
)
from recorder.translate.optimizers import STARTS_AFRESH, note_sparse_gradients, translate_optimizer
from recorder.translate.options import trains
from recorder.translate.plan import Value

DEFAULT_RATE = 0.01


class RecordOptions(Struct, frozen=True, kw_only=True):
    """The keywords of `record`. docs/recording.md describes them."""

    inputs: Any = None
    outputs: Any = None
    optimizer: Any = None
    loss_fn_str: Any = None
    loss_weights: Any = None
    iteration: int = 10
    input_shape: Any = None
    label_shape: Any = None
    is_onehot: bool | None = None
    x: Any = None
    y: Any = None
    data: Mapping[str, Any] | str | os.PathLike[str] | None = None
    seed: int = 0
    batch: int | None = None
    time: int | None = None
    keep_weights: bool = True
    drop_constraints: bool = False
    force: bool = False
    dialect: Dialect = Dialect()
    changes: Sequence[str] = ()  # made before the call, for the INI's comments
    progress: Callable[[], object] | None = None  # called after each iteration


class Setup:
    """Decides everything that the options leave open, and notes each change in the plan."""

    def __init__(self, model: Any, flat: FlatModel, options: RecordOptions) -> None:
        if options.data is not None:
            require(options.x is None and options.y is None, "give data, or x and y, not both")
            arrays = read_batch(options.data, options.batch)
            x, y = data.split(arrays, flat.input_names, flat.output_names)
            options = replace(options, x=x, y=y)
        self.flat, self.options = flat, options
        self.compiled = model if getattr(model, "compiled", False) else None
        self.context = Context(flat, options.dialect)
        self.plan = self.context.plan
        self.plan.changes += options.changes
        check_support(self.context, options.drop_constraints)
        self.random = np.random.default_rng(options.seed)

        xs = _listed(options.x, flat.input_names, "x")
        shapes = input_shapes(flat, self._given_shapes(xs), options.batch, options.time)
        for source, shape in zip(flat.sources, shapes):
            limits.within(limits.TENSOR_VALUES, prod(shape), f"values in {source.name}")
            if shape != source.shape:
                self.plan.note(f"The input {source.name} {source.shape} is recorded as {shape}.")
        ends = self._add_losses(translate_layers(self.context, shapes))
        drop_unused(self.plan)
        shares_label = self._shares_label(ends)
        optimizer_section, self.optimizer = translate_optimizer(self._optimizer())
        note_sparse_gradients(self.plan, optimizer_section)
        names = list(self.plan.steps)[: len(shapes)]
        settings = Settings(
            batch_size=shapes[0][0],
            input_layers=tuple(names) if len(names) > 1 else (),
            separate_labels=not shares_label,
        )
        layers = sections(self.plan, dict(getattr(self.optimizer, "layer_keys", {})))
        # Through the INI's text, so that nothing is recorded that the reader would refuse.
        self.model = parse_ini(format_ini(Model(settings, optimizer_section, layers)))
        self.graph = Graph(self.model)
        self._set_weights()
        self.x = self._inputs(dict(zip(names, shapes)), xs)
        # The seeded inputs that are neither tokens nor counts.
        self.scalable = [
            name
            for name, source in zip(names, flat.sources)
            if xs is None and not (source.whole_numbers or self._vocabulary(name))
        ]
        self.y = self._labels(ends, shares_label)

    def scaled_inputs(self, scale: float) -> dict[str, Array]:
        scaled = {name: data.scaled(self.plan, name, self.x[name], scale) for name in self.scalable}
        return self.x | scaled

    def _vocabulary(self, name: str) -> int:
        return data.vocabulary(data.readers(self.plan, name))

    def _given_shapes(self, xs: list[Any] | None) -> list[Any] | None:
        shape = self.options.input_shape
        shapes = None if shape is None else list(shape) if np.ndim(shape[0]) else [shape]
        if xs is None:
            return shapes
        own = [np.shape(x) for x in xs]
        require(
            shapes is None or list(map(tuple, shapes)) == own, f"x has shape {own}, not {shapes}"
        )
        return own

    def _optimizer(self) -> Any:
        optimizer = self.options.optimizer or getattr(self.compiled, "optimizer", None)
        if optimizer is None:
            self.plan.note(f"No optimizer is given: SGD at {DEFAULT_RATE} is used.")
            return keras.optimizers.SGD(DEFAULT_RATE)
        if int(getattr(optimizer, "iterations", 0)):
            self.plan.note(STARTS_AFRESH)
        return optimizer

    def _add_losses(self, outputs: list[Value]) -> dict[str, tuple[Value, Choice]]:
        """Returns, by its step's name, the value that each loss reads and its kind."""
        names, loss, weights = (
            self.flat.output_names,
            self.options.loss_fn_str,
            self.options.loss_weights,
        )
        if self.compiled and weights is None:
            weights = self.compiled.get_compile_config()["loss_weights"]
        if loss is None:
            loss = getattr(self.compiled, "loss", None) or list(map(self._default_loss, outputs))
        choices = map(choose, per_output(loss, names, "loss"))
        ends = {}
        for y, choice, weight in zip(
            outputs, choices, per_output(weights, names, "loss weight", 1.0)
        ):
            name = "loss" if len(outputs) == 1 else f"{(y.logits or y).step}_loss"
            read = add_loss(self.context, name, y, choice, weight)
            ends[next(reversed(self.plan.steps))] = read, choice
        return ends

    def _default_loss(self, y: Value) -> str:
        ending = self.plan.steps[y.step].spec.activation
        loss = {"softmax": "categorical_crossentropy", "sigmoid": "binary_crossentropy"}.get(
            ending, "mse"
        )
        self.plan.note(f"No loss is given: {loss} is used for {(y.logits or y).step}.")
        return loss

    def _shares_label(self, ends: dict[str, tuple[Value, Choice]]) -> bool:
        """As in nntrainer, one label serves every output when just one is given or described."""
        y, label_shape = self.options.y, self.options.label_shape
        values = [value for value, _ in ends.values()]
        for value in values if label_shape else ():
            require(
                prod(label_shape) == prod(value.shape),
                f"label_shape {label_shape} does not fit the output {value.shape}",
            )
        if len(ends) == 1:
            return True
        shares = not isinstance(y, list | tuple | dict) if y is not None else bool(label_shape)
        alike = len({(value.shape, value.axes) for value in values}) == 1
        require(alike or not shares, "one label cannot serve outputs of different shapes")
        return shares

    def _set_weights(self) -> None:
        kept: set[int] = set()
        for layer, replica in self.context.replicas.values():
            if layer.built and self.options.keep_weights:
                with located(layer.name), keras_errors():
                    replica.set_weights(layer.get_weights())
                alike = all(
                    w.trainable == trains(layer)
                    for w, t in zip(layer.weights, replica.weights)
                    if t.trainable
                )
                require(
                    alike, f"{layer.name}: freezing only some of its weights is not implemented"
                )
                kept.update(map(id, replica.weights))
        for name, step in self.plan.steps.items():
            declared = self.graph.node(name).declared.values()
            for weight, (variable, _) in zip(declared, step.weights):
                if id(variable) not in kept and weight.role != "constant":
                    kept.add(id(variable))
                    drawn = data.draw_weight(self.random, step.spec, weight, tuple(variable.shape))
                    variable.assign(drawn.astype(np.float32))
            if getattr(step.spec, "stateful", False):
                self.plan.note(f"{name} starts from a zero state.")

    def _inputs(self, shapes: dict[str, Any], xs: list[Any] | None) -> dict[str, Array]:
        feeds = {}
        for n, (name, shape) in enumerate(shapes.items()):
            whole = self.flat.sources[n].whole_numbers
            with located(f"the input {name}"):
                if xs is None:
                    feeds[name] = data.draw_input(self.random, self.plan, name, shape, whole)
                else:
                    feeds[name] = data.given_input(xs[n], self._vocabulary(name))
                    require(not (whole and (feeds[name] % 1).any()), "must hold whole numbers")
        return feeds

    def _labels(self, ends: dict[str, tuple[Value, Choice]], shared: bool) -> dict[str, Array]:
        y = self.options.y
        ys = _listed(y, self.flat.output_names[: 1 if shared else None], "y")
        labels = []
        for n, (name, (value, choice)) in enumerate(list(ends.items())[: 1 if shared else None]):
            with located(f"the label of {name}"):
                if ys is None:
                    labels.append(
                        data.draw_label(self.random, choice, value.shape, self.options.is_onehot)
                    )
                else:
                    labels.append(data.given_label(ys[n], choice, value.shape))
        return dict(zip(ends, labels * len(ends) if shared else labels))


def _listed(arrays: Any, names: list[str], what: str) -> list[Any] | None:
    """One array per name, from a single array, a list, or a dict."""
    if arrays is None:
        return None
    if isinstance(arrays, dict):
        return per_output(arrays, names, what)
    if len(names) == 1 and not (isinstance(arrays, list | tuple) and hasattr(arrays[0], "shape")):
        return [arrays]
    require(len(arrays) == len(names), f"{what} needs {len(names)} arrays, not {len(arrays)}")
    return list(arrays)
