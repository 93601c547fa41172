"""nntrainer's dropout and zoneout, with the masks held as weights so that a run can be replayed."""

from typing import Any

from recorder.framework import Tensor, keras, tf
from recorder.oracles.base import Oracle, registered

OutputAndStates = tuple[Tensor, list[Tensor]]


def _dropped(
    cell: Any, x: Tensor, states: list[Tensor], keep: Tensor, rate: float
) -> OutputAndStates:
    h, new = cell(x, states)
    h = h * keep / (1 - rate)
    return h, [h, *keras.tree.flatten(new)[1:]]


@registered
class DropoutCell(Oracle):
    """One step with dropout on h. Call it once for each `timestep` below `steps`."""

    def __init__(self, cell: Any, rate: float, steps: int, **base: Any) -> None:
        super().__init__({"cell": cell, "rate": rate, "steps": steps}, **base)

    def build(self, input_shape: Any) -> None:
        self.cell.build(input_shape)
        self.masks = [self.stored_mask("mask", self.steps, input_shape[0], self.cell.units)]

    def call(self, inputs: Tensor, states: list[Tensor], timestep: int = 0) -> OutputAndStates:
        return _dropped(self.cell, inputs, states, self.masks[0][timestep], self.rate)


@registered
class ZoneoutCell(Oracle):
    """One LSTM step with zoneout. Call it once for each `timestep` below `steps`."""

    def __init__(self, cell: Any, rates: tuple[float, float], steps: int, **base: Any) -> None:
        super().__init__({"cell": cell, "rates": tuple(rates), "steps": steps}, **base)

    def build(self, input_shape: Any) -> None:
        self.cell.build(input_shape)
        shape = (self.steps, input_shape[0], self.cell.units)
        self.masks = [self.stored_mask(f"{state}_mask", *shape) for state in "hc"]

    def call(self, inputs: Tensor, states: list[Tensor], timestep: int = 0) -> OutputAndStates:
        _, new = self.cell(inputs, states)
        h, c = (
            tf.where(mask[timestep] > 0, fresh, old)
            for mask, fresh, old in zip(self.masks, new, states)
        )
        return h, [h, c]


@registered
class MaskBesideInput(Oracle):
    """A cell that finds its dropout mask in the last columns of its input."""

    def __init__(self, cell: Any, rate: float, **base: Any) -> None:
        super().__init__({"cell": cell, "rate": rate}, **base)
        self.state_size, self.output_size = cell.state_size, cell.units

    def build(self, input_shape: Any) -> None:
        self.cell.build(input_shape)

    def call(self, inputs: Tensor, states: list[Tensor]) -> OutputAndStates:
        units = self.cell.units
        return _dropped(self.cell, inputs[:, :-units], states, inputs[:, -units:], self.rate)


@registered
class DropoutRNN(keras.layers.RNN):
    """A sequence layer with dropout on h. The mask rides beside x through Keras's own loop."""

    def __init__(self, cell: Any, rate: float, **options: Any) -> None:
        wrapped = isinstance(cell, MaskBesideInput)
        super().__init__(cell if wrapped else MaskBesideInput(cell, rate), **options)
        self.rate = rate

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"rate": self.rate}

    def build(self, sequences_shape: Any, initial_state_shape: Any = None) -> None:
        super().build(sequences_shape, initial_state_shape)
        shape = (sequences_shape[1], sequences_shape[0], self.cell.output_size)
        self.masks = [
            self.add_weight(shape=shape, initializer="ones", name="mask", trainable=False)
        ]

    def inner_loop(self, sequences: Tensor, *args: Any, **kwargs: Any) -> Any:
        both = tf.concat([sequences, tf.transpose(self.masks[0], (1, 0, 2))], axis=2)
        return super().inner_loop(both, *args, **kwargs)
