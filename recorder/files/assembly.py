"""Call the parts of a saved model on symbolic tensors. Nested models are opened up."""

from math import prod
from typing import Any

from nntr.errors import InputError, located, require
from recorder.files.architecture import Part
from recorder.files.nodes import SavedCall, SavedTensor, layer_call
from recorder.framework import keras
from recorder.masks import SameMask
from recorder.ordering import in_running_order
from recorder.translate.context import keras_errors
from recorder.translate.merging import MERGING_LAYERS

Tensors = list[Any]


class Assembly:
    def __init__(self, model: Part, stored_values: int, data_shape: Any) -> None:
        self._stored_values = stored_values
        if model.kind == "Sequential":
            first = next(iter(model.parts.values()))
            shape = model.shape or data_shape
            require(shape, "does not say what shape its input has; give --data")
            name = first.name if first.kind == "InputLayer" else "input"
            self.inputs = [_input(name, shape, first.whole_numbers)]
            self.input_names = [self.inputs[0].name]
            self.output_names = [next(reversed(model.parts))]
        else:
            parts = [model.parts[x.layer] for x in model.inputs]
            self.inputs = [_input(part.name, part.shape, part.whole_numbers) for part in parts]
            self.input_names, self.output_names = model.input_names, model.output_names
        self.outputs = self._apply(model, self.inputs, None)

    def _apply(
        self, part: Part, tensors: Tensors, training: bool | None, mask: Any = None
    ) -> Tensors:
        if part.kind == "InputLayer":
            return tensors
        if part.layer is not None:
            with located(part.name), keras_errors():
                self._require_room(part.layer, tensors[0])
                return _call(part.layer, tensors, training, mask)
        require(part.parts, f"{part.name}: an operation in a Sequential model is not implemented")
        _require_no_rounding(part, tensors)
        if part.kind != "Sequential":
            return self._graph(part, tensors, training)
        for inner in part.parts.values():
            tensors = self._apply(inner, tensors, training)
        return tensors

    def _graph(self, model: Part, tensors: Tensors, training: bool | None) -> Tensors:
        wanted = [x for part in model.parts.values() for call in part.calls for x in call.tensors()]
        wanted += model.outputs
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

        if part.operation:
            with located(part.name), keras_errors():
                return part.operation.apply(saved, tensor)
        call = layer_call(saved)
        tensors = list(map(tensor, call.inputs))
        masks = [mask and tensor(mask) for mask in call.masks]
        training = training if call.training is None else call.training
        if not part.parts:
            require(not any(call.masks[1:]), f"{part.name}: several masks are not implemented")
            return self._apply(part, tensors, training, next(iter(masks), None))
        for n, mask in enumerate(masks):
            if mask is not None:
                tensors[n] = SameMask(name=part.name.replace("/", "_"))(tensors[n], mask=mask)
        if call.names:
            by_name = dict(zip(call.names, tensors, strict=True))
            tensors = [by_name[key] for key in part.input_names]
        return self._apply(part, tensors, training)

    def _require_room(self, layer: Any, x: Any) -> None:
        """A small file must not make us allocate a huge layer."""
        inner = getattr(layer, "forward_layer", None) or getattr(layer, "layer", layer)
        inner = getattr(inner, "cell", inner)
        units = max(getattr(inner, size, 0) for size in ("units", "filters", "output_dim"))
        recurrent_rows = units if hasattr(inner, "state_size") else 0
        rows = getattr(inner, "input_dim", 0) or (x.shape[-1] or 1) + recurrent_rows
        fits = units * rows * prod(getattr(inner, "kernel_size", ())) <= self._stored_values
        require(fits or layer.built, "has more weights than the file holds")


def _input(name: str, shape: Any, whole_numbers: bool) -> Any:
    dtype = "int32" if whole_numbers else "float32"
    return keras.Input(batch_shape=shape, dtype=dtype, name=name.replace("/", "_"))


def _require_no_rounding(model: Part, tensors: Tensors) -> None:
    """A nested model converts its inputs to its own dtypes. Token ids lose nothing by that."""
    sources = [model.parts[x.layer] for x in model.inputs] or [next(iter(model.parts.values()))]
    rounds = any(part.whole_numbers and "float" in x.dtype for part, x in zip(sources, tensors))
    tokens = any(type(leaf) is keras.layers.Embedding for leaf in model.leaves())
    require(tokens or not rounds, f"{model.name}: rounding its input is not implemented")


def _call(layer: Any, tensors: Tensors, training: bool | None, mask: Any) -> Tensors:
    keywords = {} if mask is None else {"mask": mask}
    # Dropout is always off, so `training` matters to batch normalization alone.
    if training is False and isinstance(layer, keras.layers.BatchNormalization):
        keywords["training"] = False
    if type(layer).__name__ in MERGING_LAYERS:
        arguments = [tensors]
    elif isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional):
        arguments = tensors[:1]
        keywords |= {"initial_state": tensors[1:]} if tensors[1:] else {}
    elif hasattr(layer, "state_size"):  # a cell
        arguments = [tensors[0], tensors[1:]]
    else:
        require(len(tensors) == 1, "a second positional argument is not implemented")
        arguments = tensors
    return keras.tree.flatten(layer(*arguments, **keywords))
