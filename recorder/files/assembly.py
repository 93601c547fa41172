"""Call the parts of a saved model on symbolic tensors. Nested models are opened up."""

from typing import Any

from nntr.errors import InputError, located, require
from recorder.files.allocation import require_modest, require_modest_state
from recorder.files.architecture import Part
from recorder.files.arguments import arranged, bind
from recorder.files.masking import AttachedMask, MaskRules
from recorder.files.naming import name_apart
from recorder.files.nodes import SavedCall, SavedTensor, layer_call
from recorder.files.stock import AUGMENTATIONS, with_inner_layers
from recorder.framework import KerasLayer, keras
from recorder.masks import SameMask
from recorder.ordering import in_running_order
from recorder.translate.context import keras_errors

Tensors = list[Any]
_RANDOM_OPTIONS = ("rate", "stddev", "dropout", "recurrent_dropout")


class Assembly:
    def __init__(
        self, model: Part, data_shape: Any, inference: MaskRules | None, notes: list[str]
    ) -> None:
        """`inference` is None for a training golden, where Keras never runs the model."""
        self._inference, self._notes = inference, notes
        self._wrappers: dict[Part, KerasLayer] = {}
        if model.kind == "Sequential":
            first = next(iter(model.parts.values()))
            shape = model.shape or data_shape
            require(shape, "does not say what shape its input has; give --data")
            name = first.name if first.kind == "InputLayer" else "input"
            self.inputs = [_input(name, shape, first.dtype)]
            self.input_names = [self.inputs[0].name]
            self.output_names = [next(reversed(model.parts))]
        else:
            parts = [model.parts[x.layer] for x in model.inputs]
            self.inputs = [_input(part.name, part.shape, part.dtype) for part in parts]
            self.input_names, self.output_names = model.input_names, model.output_names
        self.outputs = self._apply(model, self.inputs, None)
        if inference and model.kind != "Sequential":
            self._drop_unread_inputs(model)

    def _drop_unread_inputs(self, model: Part) -> None:
        """Such as a label that only model.add_loss reads. Keras 3 allows no such input."""
        kept = [n for n, x in enumerate(model.inputs) if x.layer in model.needed]
        if len(self.input_names) == len(self.inputs):
            self.input_names = [self.input_names[n] for n in kept]
        self.inputs = [self.inputs[n] for n in kept]

    def _apply(self, part: Part, tensors: Tensors, training: bool | None) -> Tensors:
        if part.kind == "InputLayer":
            return tensors
        if part.layer is not None or part.wrapped:
            with located(part.name), keras_errors():
                return self._call(part, tensors, {}, training)
        require(part.parts, f"{part.name}: an operation in a Sequential model is not implemented")
        _require_no_rounding(part, tensors)
        if part.kind != "Sequential":
            return self._graph(part, tensors, training)
        for inner in part.parts.values():
            tensors = self._apply(inner, tensors, training)
        return tensors

    def _graph(self, model: Part, tensors: Tensors, training: bool | None) -> Tensors:
        wanted = [x for part in model.parts.values() for call in part.calls for x in call.tensors()]
        wanted += model.outputs + [x for x in model.branch_tensors if x.layer in model.parts]
        # Some versions count a nested model's calls from 1, because building it was its first.
        first_call = {
            x.layer: x.call for x in sorted(wanted, reverse=True) if model.parts[x.layer].parts
        }
        pending = {
            (name, first_call.get(name, 0) + n): call
            for name, part in model.parts.items()
            for n, call in enumerate(part.calls)
        }
        for name, _ in sorted(pending.keys() - {x[:2] for x in wanted}):
            raise InputError(f"{name} has a call that feeds no output, which is not implemented")
        made = {(x.layer, 0): [tensor] for x, tensor in zip(model.inputs, tensors, strict=True)}
        needs = {
            key: [x[:2] for x in call.tensors() if x[:2] not in made]
            for key, call in pending.items()
        }
        for name, index in in_running_order(needs):
            call = pending.pop((name, index))
            made[name, index] = self._replay(model.parts[name], call, made, training)
        for name, _ in pending:
            raise InputError(f"{name} waits for a tensor that no layer makes")
        return [made[y[:2]][y.output] for y in model.outputs]

    def _replay(
        self,
        part: Part,
        saved: SavedCall,
        made: dict[tuple[str, int], Tensors],
        training: bool | None,
    ) -> Tensors:
        def tensor(x: SavedTensor) -> Any:
            return made[x[:2]][x.output]

        if not part.parts:
            with located(part.name), keras_errors():
                if part.operation:
                    return _modest(part.operation.apply(saved, tensor))
                kind = keras.layers.TimeDistributed if part.wrapped else type(part.layer)
                tensors, keywords = bind(kind, saved, tensor)
                training = keywords.pop("training", training)
                return self._call(part, tensors, keywords, training)
        call = layer_call(saved)
        tensors = list(map(tensor, call.inputs))
        for n, mask in enumerate(call.masks):
            if mask is not None:
                marker = AttachedMask if self._inference else SameMask
                tensors[n] = marker(name=part.name.replace("/", "_"))(tensors[n], mask=tensor(mask))
        if call.names:
            by_name = dict(zip(call.names, tensors, strict=True))
            tensors = [by_name[key] for key in part.input_names]
        return self._apply(part, tensors, training if call.training is None else call.training)

    def _call(
        self, part: Part, tensors: Tensors, keywords: dict[str, Any], training: bool | None
    ) -> Tensors:
        layer = self._wrapper(part, part.wrapped, tensors[0]) if part.wrapped else part.layer
        for inner in with_inner_layers(layer):
            if getattr(inner, "stateful", False):
                require(part.kind != "TimeDistributed", "a stateful layer in it is not implemented")
                require_modest_state(inner, tensors[0].shape)
        if self._inference:
            keywords = self._inference.apply(part.kind, layer, tensors, keywords)
            if part.kind in AUGMENTATIONS and "float" not in tensors[0].dtype:
                tensors = [keras.ops.cast(tensors[0], "float32")]
            if training:
                self._switch_training_off(part)
        # Dropout is always off, so `training` matters to batch normalization alone.
        elif training is False and isinstance(layer, keras.layers.BatchNormalization):
            keywords = keywords | {"training": False}
        arguments, keywords = arranged(layer, tensors, keywords)
        return _modest(keras.tree.flatten(layer(*arguments, **keywords)))

    def _wrapper(self, part: Part, model: Part, x: Any) -> KerasLayer:
        """TimeDistributed needs its model whole, so this one is not opened up."""
        if part not in self._wrappers:
            step = keras.Input(x.shape[2:], dtype=x.dtype)
            outputs = self._apply(model, [step], None)
            require(len(outputs) == 1, "a model with several outputs in it is not implemented")
            name_apart(outputs)
            inner = keras.Model(step, outputs[0], name=model.name.replace("/", "_"))
            self._wrappers[part] = keras.layers.TimeDistributed(
                inner, name=part.name.replace("/", "_")
            )
        return self._wrappers[part]

    def _switch_training_off(self, part: Part) -> None:
        """The call has training=True, which `predict` obeys."""
        layers = [inner for leaf in part.leaves() for inner in with_inner_layers(leaf)]
        require(
            not any(isinstance(x, keras.layers.BatchNormalization) and x.trainable for x in layers),
            "batch normalization that is called with training=True is not implemented",
        )
        note = f"{part.name} is called with training=True, but its randomness is off."
        random = any(getattr(x, option, 0) for x in layers for option in _RANDOM_OPTIONS)
        if random and note not in self._notes:
            self._notes.append(note)


def _modest(tensors: Tensors) -> Tensors:
    for tensor in tensors:
        require_modest(tensor.shape)
    return tensors


def _input(name: str, shape: Any, dtype: str) -> Any:
    with located(name):
        require_modest(shape)
    return keras.Input(batch_shape=shape, dtype=dtype, name=name.replace("/", "_"))


def _require_no_rounding(model: Part, tensors: Tensors) -> None:
    """A nested model converts its inputs to its own dtypes. Token ids lose nothing by that."""
    sources = [model.parts[x.layer] for x in model.inputs] or [next(iter(model.parts.values()))]
    rounds = any(part.whole_numbers and "float" in x.dtype for part, x in zip(sources, tensors))
    tokens = any(type(leaf) is keras.layers.Embedding for leaf in model.leaves())
    require(tokens or not rounds, f"{model.name}: rounding its input is not implemented")
