"""From a model and the options of `record()` to a plan, its INI, its weights and its batch."""

from math import prod
from typing import Any

import numpy as np
from msgspec.structs import replace

from nntr import limits
from nntr.errors import located, require
from nntr.spec.base import Shape
from nntr.spec.graph import Graph
from nntr.spec.ini_reader import parse_ini
from nntr.spec.ini_writer import format_ini
from nntr.spec.model import Model
from nntr.trace.base import Array
from recorder.calls import FlatModel, Source
from recorder.run import data
from recorder.run.batches import read_batch
from recorder.run.options import RecordOptions
from recorder.run.shapes import input_shapes
from recorder.translate.context import Context, Dialect, keras_errors
from recorder.translate.losses import per_output
from recorder.translate.model import check_support, translate_layers
from recorder.translate.options import trains
from recorder.translate.plan import Value


class Setup:
    """Decides everything that the options leave open, and notes each change in the plan."""

    def __init__(
        self, flat: FlatModel, options: RecordOptions, distrusts_masks: bool = False
    ) -> None:
        if options.data is not None:
            require(options.x is None and options.y is None, "give data, or x and y, not both")
            arrays = read_batch(options.data, options.batch)
            x, y = data.split(arrays, flat.input_names, flat.output_names)
            options = replace(options, x=x, y=y)
        self.flat, self.options = flat, options
        self.context = Context(flat, options.dialect or Dialect(), options.train, distrusts_masks)
        self.plan = self.context.plan
        self.plan.changes += options.changes
        check_support(self.context, options.drop_constraints)
        self.random = np.random.default_rng(options.seed)

        xs = listed(options.x, flat.input_names, "x")
        shapes = input_shapes(flat, self._given_shapes(xs), options.batch, options.time)
        for source, shape in zip(flat.sources, shapes):
            limits.within(limits.TENSOR_VALUES, prod(shape), f"values in {source.name}")
            if shape != source.shape:
                self.plan.note(f"The input {source.name} {source.shape} is recorded as {shape}.")
        outputs = translate_layers(self.context, shapes)
        names = list(self.plan.steps)[: len(shapes)]
        # Through the INI's text, so that nothing is recorded that the reader would refuse.
        self.model = parse_ini(format_ini(self._describe(outputs, names, shapes[0][0])))
        self.graph = Graph(self.model)
        self._set_weights()
        self.x = self._inputs(dict(zip(names, shapes)), xs)
        # The seeded inputs that are no tokens, counts or masks.
        self.scalable = [name for name, x in self.x.items() if xs is None and (x % 1).any()]

    def _describe(self, outputs: list[Value], names: list[str], batch: int) -> Model:
        """The model for the INI. `names` are those of its inputs."""
        raise NotImplementedError

    def _shapes_of(self, xs: list[Any]) -> list[Shape]:
        return [np.shape(x) for x in xs]

    def _seeded_input(self, name: str, shape: Shape, source: Source) -> Array:
        return data.draw_input(self.random, self.plan, name, shape, source.whole_numbers)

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
        own = self._shapes_of(xs)
        require(
            shapes is None or list(map(tuple, shapes)) == own, f"x has shape {own}, not {shapes}"
        )
        return own

    def _set_weights(self) -> None:
        kept: set[int] = set()
        for layer, replica in self.context.replicas.values():
            # An opaque layer runs in the model itself, so the others must have its weights too.
            if layer.built and (self.options.keep_weights or self.context.opaque_tensors):
                with located(layer.name), keras_errors():
                    replica.set_weights(layer.get_weights())
                alike = all(
                    w.trainable == trains(layer)
                    for w, t in zip(layer.weights, replica.weights)
                    if t.trainable
                )
                require(
                    alike or not self.options.train,
                    f"{layer.name}: freezing only some of its weights is not implemented",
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
                    feeds[name] = self._seeded_input(name, shape, self.flat.sources[n])
                else:
                    feeds[name] = data.given_input(xs[n], self._vocabulary(name))
                    require(not (whole and (feeds[name] % 1).any()), "must hold whole numbers")
        return feeds


def listed(arrays: Any, names: list[str], what: str) -> list[Any] | None:
    """One array per name, from a single array, a list, or a dict."""
    if arrays is None:
        return None
    if isinstance(arrays, dict):
        return per_output(arrays, names, what)
    if len(names) == 1 and not (isinstance(arrays, list | tuple) and hasattr(arrays[0], "shape")):
        return [arrays]
    require(len(arrays) == len(names), f"{what} needs {len(names)} arrays, not {len(arrays)}")
    return list(arrays)
