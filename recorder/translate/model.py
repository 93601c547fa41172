"""A whole model: check every layer, translate each call, and write the result as INI sections."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from nntr.errors import InputError, located, require
from nntr.spec import basic, losses
from nntr.spec.base import LayerSpec, Shape, WeightedSpec
from nntr.spec.model import Model, Settings
from nntr.spec.recurrent import TimestepGRUCellSpec
from recorder.framework import KerasLayer
from recorder.translate import basic as _basic  # noqa: F401  (importing registers translations)
from recorder.translate import featurewise, merging, recurrent, spatial  # noqa: F401
from recorder.translate.context import TRANSLATIONS, Context
from recorder.translate.options import nested, refusals
from recorder.translate.plan import Plan, Value, natural, unchanged

_KEYWORDS = ("training", "timestep", "mask")  # Keras lets only a layer that obeys a mask take one


def check_support(c: Context, drop_constraints: bool) -> None:
    """Refuse everything that we do not implement, all at once."""
    found = []
    for call in c.flat.calls:
        extra = [f"the argument {name}" for name in call.keywords if name not in _KEYWORDS]
        for what in (*problems(call.layer), *extra):
            if "_constraint=" in what and drop_constraints:
                c.plan.note(f"{call.layer.name}: {what} is dropped, which changes the updates.")
            else:
                hint = " (see --drop-constraints)" * ("_constraint=" in what)
                found.append(f"{call.layer.name}: {what}{hint}")
    require(not found, f"not implemented: {'; '.join(dict.fromkeys(found))}")


def problems(layer: KerasLayer) -> Iterator[str]:
    if type(layer) not in TRANSLATIONS:
        yield type(layer).__name__
        return
    yield from refusals(layer, TRANSLATIONS[type(layer)].options)
    for part in nested(layer).values():
        yield from problems(part)


def translate_layers(c: Context, shapes: list[Shape]) -> list[Value]:
    """Add a step for each input and each call. Returns the model's outputs."""
    formats = {getattr(call.layer, "data_format", None) for call in c.flat.calls}
    values: dict[int, Value] = {}
    for source, shape in zip(c.flat.sources, shapes):
        with located(source.name):
            image = len(shape) == 4 and "channels_first" not in formats
            value = Value("", 0, shape, (3, 1, 2) if image else natural(len(shape)))
        spec = basic.InputSpec(name=source.name, input_shape=value.stored_shape[1:])
        [values[source.tensor]] = c.plan.add(spec, unchanged, [], [(shape, value.axes)])
    for call in c.flat.calls:
        c.call = call
        with located(call.layer.name):
            translate = TRANSLATIONS[type(call.layer)].function
            outputs = translate(c, call.layer, [values[tensor] for tensor in call.inputs])
            if len(outputs) != len(call.outputs):
                raise InputError("has several outputs, so it needs a functional model")
        values |= zip(call.outputs, outputs)
    return [values[tensor] for tensor in c.flat.outputs]


def drop_unused(plan: Plan) -> None:
    """Remove the activations that a loss has folded in."""
    used: set[str] = set()
    for name, step in reversed(list(plan.steps.items())):
        if name in used or isinstance(step.spec, losses.LossSpec | basic.InputSpec):
            used.update(x.step for x in step.inputs)
        else:
            del plan.steps[name]


def sections(plan: Plan, layer_keys: dict[str, Any]) -> tuple[LayerSpec, ...]:
    """`input_layers` is left out where a layer reads the section above it."""
    specs: list[LayerSpec] = []
    for step in plan.steps.values():
        spec = (
            replace(step.spec, **layer_keys) if isinstance(step.spec, WeightedSpec) else step.spec
        )
        if isinstance(spec, TimestepGRUCellSpec):
            spec = replace(spec, input_layers=spec.input_layers[:1])
        elif specs and spec.input_layers == (specs[-1].name,):
            spec = replace(spec, input_layers=())
        specs.append(spec)
    return tuple(specs)


def with_model_loss(model: Model, plan: Plan) -> Model:
    """The same model with nntrainer's usual `loss` key for its loss sections, if that will do."""
    ends = [step for step in plan.steps.values() if isinstance(step.spec, losses.LossSpec)]
    kinds = {type(step.spec) for step in ends}
    read = [x.step for step in plan.steps.values() for x in step.inputs]
    # The `loss` key puts a loss on every layer that nothing reads.
    plain = len(plan.steps.keys() - set(read)) == len(ends) and all(
        replace(step.spec, name="", input_layers=()) == type(step.spec)()
        and read.count(step.inputs[0].step) == 1
        and step.inputs[0].output == 0
        for step in ends
    )
    others = tuple(layer for layer in model.layers if not isinstance(layer, losses.LossSpec))
    if plain and kinds == {losses.MSESpec}:
        return replace(model, settings=_loss(model, "mse"), layers=others)
    if plain and kinds <= {losses.CrossSoftmaxSpec, losses.CrossSigmoidSpec}:
        finals = tuple(
            basic.ActivationSpec(
                name=f"{step.spec.name}_activation",
                input_layers=step.spec.input_layers,
                activation="softmax" if type(step.spec) is losses.CrossSoftmaxSpec else "sigmoid",
            )
            for step in ends
        )
        return replace(model, settings=_loss(model, "cross"), layers=others + finals)
    return model


def _loss(model: Model, name: str) -> Settings:
    return replace(model.settings, loss=name)
