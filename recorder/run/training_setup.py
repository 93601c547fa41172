"""What a training golden holds besides the model: its losses, labels and optimizer."""

from math import prod
from typing import Any

from nntr.errors import located, require
from nntr.spec.model import Model, Settings
from nntr.trace.base import Array
from recorder.calls import FlatModel
from recorder.framework import keras
from recorder.run import data
from recorder.run.options import RecordOptions
from recorder.run.preparation import Setup, listed
from recorder.translate.losses import Choice, add_loss, choose, per_output
from recorder.translate.model import drop_unused, sections
from recorder.translate.optimizers import STARTS_AFRESH, note_sparse_gradients, translate_optimizer
from recorder.translate.plan import Value

DEFAULT_RATE = 0.01


class TrainingSetup(Setup):
    def __init__(self, model: Any, flat: FlatModel, options: RecordOptions) -> None:
        self.compiled = model if getattr(model, "compiled", False) else None
        super().__init__(flat, options)
        self.y = self._labels(self._ends, self._shares_label(self._ends))

    def _describe(self, outputs: list[Value], names: list[str], batch: int) -> Model:
        self._ends = self._add_losses(outputs)
        drop_unused(self.plan)
        settings = Settings(
            batch_size=batch,
            input_layers=tuple(names) if len(names) > 1 else (),
            separate_labels=not self._shares_label(self._ends),
        )
        section, self.optimizer = translate_optimizer(self._optimizer())
        note_sparse_gradients(self.plan, section)
        return Model(
            settings, section, sections(self.plan, getattr(self.optimizer, "layer_keys", {}))
        )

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

    def _labels(self, ends: dict[str, tuple[Value, Choice]], shared: bool) -> dict[str, Array]:
        y = self.options.y
        ys = listed(y, self.flat.output_names[: 1 if shared else None], "y")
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
