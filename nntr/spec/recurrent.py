"""Recurrent layers: whole sequences, single cells, GRUBlockCell and SRU."""

from typing import ClassVar, Literal

from nntr.errors import require
from nntr.spec.base import (
    Count,
    Decay,
    Elementwise,
    Index,
    Rate,
    Shape,
    Weight,
    WeightedSpec,
    require_shape,
    spell,
)

GATES = {
    "rnn": ("hidden",),
    "gru": ("update", "reset", "candidate"),
    "lstm": ("input", "forget", "candidate", "output"),
}
REVERSE = "reverse_"  # starts the names of the second direction's weights
DROPOUT_OFF = 0.001  # nntrainer drops nothing up to this rate


class RecurrentSpec(WeightedSpec, frozen=True, kw_only=True):
    cell: ClassVar[str]
    spelled = ("integrate_bias", "reset_after", "return_sequences")
    unit: Count
    hidden_state_activation: Elementwise = "tanh"
    recurrent_activation: Elementwise = "sigmoid"
    reset_after: bool = True
    integrate_bias: bool = False
    disable_bias: bool = False
    dropout_rate: Decay = 0.0
    stored_mask: bool = False
    max_timestep: Count | None = None

    def __post_init__(self) -> None:
        require(
            self.stored_mask or self.dropout_rate <= DROPOUT_OFF,
            "dropout_rate draws a random mask that no file can replay; see stored_mask",
        )

    def gates(self) -> tuple[str, ...]:
        return GATES[self.cell]

    def activations(self) -> dict[str, str]:
        keys = ("hidden_state_activation", "recurrent_activation")
        return {key: getattr(self, key) for key in keys if key not in self.lacks}

    def states(self) -> str:
        return "hc" if self.cell == "lstm" else "h"

    def cell_weights(self, width: int) -> dict[str, Weight]:
        columns = len(self.gates()) * self.unit
        weights = {
            "weight_ih": Weight("kernel", (width, columns)),
            "weight_hh": Weight("recurrent", (self.unit, columns)),
        }
        if self.disable_bias:
            return weights
        bias = Weight("bias", (columns,))
        if self.integrate_bias:
            return weights | {"bias_h": bias}
        return weights | {"bias_ih": bias, "bias_hh": bias._replace(first_bias="bias_ih")}

    def state_shape(self, inputs: list[Shape]) -> Shape:
        """The shape of one state, which every input after the first must have."""
        state = (inputs[0][0], 1, 1, self.unit)
        for shape in inputs[1:]:
            require_shape("a state", shape, state)
        return state


class SequenceSpec(RecurrentSpec, frozen=True, kw_only=True):
    """Inputs: x, then optionally every state. Outputs: y, then optionally every state."""

    loops_over_time = True
    return_sequences: bool = False
    bidirectional: bool = False
    merge_mode: Literal["concat", "sum", "mul", "ave", "none"] = "concat"
    last_output: Literal["last_row", "final_state"] = "last_row"
    go_backwards: bool = False
    return_state: bool = False
    stateful: bool = False
    mask_from: tuple[str, ...] = ()
    zero_output_for_mask: bool = False

    def directions(self) -> tuple[str, ...]:
        """The prefix of each direction's weights."""
        return ("", REVERSE) if self.bidirectional else ("",)

    def input_counts(self) -> tuple[int, ...]:
        return (1,) if self.stateful else (1, 1 + len(self.directions()) * len(self.states()))

    def outputs(self, inputs: list[Shape]) -> list[Shape]:
        batch, channels, steps, _ = inputs[0]
        require(channels == 1, f"needs a sequence 1:T:F, not {spell(inputs[0])}")
        require(self.max_timestep in (None, steps), f"max_timestep must be the {steps} steps")
        require(not (self.bidirectional and self.go_backwards), "go_backwards needs one direction")
        require(self.bidirectional or self.merge_mode == "concat", "merge_mode needs bidirectional")
        directions = len(self.directions())
        width = self.unit * (directions if self.merge_mode == "concat" else 1)
        y: Shape = (batch, 1, steps if self.return_sequences else 1, width)
        states = [self.state_shape(inputs)] * directions * len(self.states())
        return [y] * (2 if self.merge_mode == "none" else 1) + states * self.return_state

    def weights(self, inputs: list[Shape]) -> dict[str, Weight]:
        batch, _, steps, width = inputs[0]
        weights = self.cell_weights(width)
        if self.stored_mask:
            shape = (steps, batch, self.unit)
            weights["dropout_mask"] = Weight("mask", shape, drop_rate=self.dropout_rate)
        for name, weight in list(weights.items()) if self.bidirectional else ():
            first_bias = weight.first_bias and REVERSE + weight.first_bias
            weights[REVERSE + name] = weight._replace(first_bias=first_bias, forward_name=name)
        return weights | dict.fromkeys(self.running(), Weight("state", (batch, self.unit)))

    def running(self) -> tuple[str, ...]:
        ways = self.directions() if self.stateful else ()
        return tuple(f"{way}state_{state}" for way in ways for state in self.states())

    def mask_sources(self) -> tuple[str, ...]:
        return self.mask_from

    def workspace(self, inputs: list[Shape]) -> int:
        return inputs[0][0] * inputs[0][2] * len(self.gates()) * self.unit


class RNNSpec(SequenceSpec, frozen=True, kw_only=True):
    type = cell = "rnn"
    lacks = ("recurrent_activation", "reset_after", "max_timestep")


class GRUSpec(SequenceSpec, frozen=True, kw_only=True):
    type = cell = "gru"
    lacks = ("max_timestep",)


class LSTMSpec(SequenceSpec, frozen=True, kw_only=True):
    type = cell = "lstm"
    lacks = ("reset_after",)


class SingleStepSpec(RecurrentSpec, frozen=True, kw_only=True):
    """One step. Inputs: x and every state. Outputs: every new state."""

    timestep: Index | None = None

    def input_counts(self) -> tuple[int, ...]:
        return (1 + len(self.states()),)

    def masks(self) -> dict[str, float]:
        """The rate of each stored mask."""
        return {"dropout_mask": self.dropout_rate} if self.stored_mask else {}

    def outputs(self, inputs: list[Shape]) -> list[Shape]:
        batch, *_, width = inputs[0]
        require_shape("one step's input", inputs[0], (batch, 1, 1, width))
        in_range = (self.timestep or 0) < (self.max_timestep or 1)
        require(in_range, "timestep must be below max_timestep")
        return [self.state_shape(inputs)] * len(self.states())

    def weights(self, inputs: list[Shape]) -> dict[str, Weight]:
        shape = (self.max_timestep or 1, inputs[0][0], self.unit)
        masks = {name: Weight("mask", shape, drop_rate=rate) for name, rate in self.masks().items()}
        return self.cell_weights(inputs[0][3]) | masks


class RNNCellSpec(SingleStepSpec, frozen=True, kw_only=True):
    type, cell = "rnncell", "rnn"
    lacks = ("recurrent_activation", "reset_after")


class GRUCellSpec(SingleStepSpec, frozen=True, kw_only=True):
    type, cell = "grucell", "gru"


class TimestepGRUCellSpec(SingleStepSpec, frozen=True, kw_only=True):
    """`grucell` with x as its only input: the graph wires in the step before's output."""

    type, cell = "grucell", "gru"
    lacks = ("reset_after", "integrate_bias", "disable_bias")
    integrate_bias: bool = True

    def input_counts(self) -> tuple[int, ...]:
        return (2,) if self.timestep else (1,)

    def cell_weights(self, width: int) -> dict[str, Weight]:
        return dict(zip(("weight_xh", "weight_hh", "bias_h"), super().cell_weights(width).values()))


class LSTMCellSpec(SingleStepSpec, frozen=True, kw_only=True):
    type, cell = "lstmcell", "lstm"
    lacks = ("reset_after",)


class ZoneoutLSTMCellSpec(SingleStepSpec, frozen=True, kw_only=True):
    type, cell = "zoneout_lstmcell", "lstm"
    lacks = ("reset_after", "dropout_rate", "stored_mask")
    hidden_state_zoneout_rate: Rate = 0.0
    cell_state_zoneout_rate: Rate = 0.0
    test: bool = False

    def __post_init__(self) -> None:
        require(None not in (self.timestep, self.max_timestep), "needs timestep and max_timestep")
        require(
            self.test or {self.hidden_state_zoneout_rate, self.cell_state_zoneout_rate} <= {0, 1},
            "a zoneout rate draws a random mask that no file can replay; see test = true",
        )

    def masks(self) -> dict[str, float]:
        rates = {
            "hidden_state_zoneout_mask": self.hidden_state_zoneout_rate,
            "cell_state_zoneout_mask": self.cell_state_zoneout_rate,
        }
        return rates if self.test else {}


class GRUBlockCellSpec(WeightedSpec, frozen=True, kw_only=True):
    """TensorFlow's op. Inputs: x, h_prev. Outputs: r, u, c, h."""

    type = "gru_block_cell"
    cell: ClassVar[str] = "gru"
    extra_derivatives = ("d_c_bar", "d_r_bar_u_bar")
    unit: Count

    def input_counts(self) -> tuple[int, ...]:
        return (2,)

    def outputs(self, inputs: list[Shape]) -> list[Shape]:
        batch, *_, width = inputs[0]
        require_shape("one step's input", inputs[0], (batch, 1, 1, width))
        require_shape("h_prev", inputs[1], (batch, 1, 1, self.unit))
        return [inputs[1]] * 4

    def extra_shapes(self, inputs: list[Shape]) -> list[Shape]:
        return [inputs[1], (*inputs[1][:3], 2 * self.unit)]

    def differentiable(self, output: int) -> bool:
        return output == 3  # GRUBlockCellGrad takes d_h alone

    def weights(self, inputs: list[Shape]) -> dict[str, Weight]:
        rows, unit = inputs[0][3] + self.unit, self.unit
        return {
            "w_ru": Weight("kernel", (rows, 2 * unit)),
            "w_c": Weight("kernel", (rows, unit)),
            "b_ru": Weight("bias", (2 * unit,)),
            "b_c": Weight("bias", (unit,)),
        }


class SRUSpec(WeightedSpec, frozen=True, kw_only=True):
    """Deeplearning4j's `sru` over 1:D:T, or `sru_bi` over 1:T:D. Inputs: x[, c0]. Outputs: h, c."""

    type = "sru"
    loops_over_time = True
    bidirectional: bool = False
    stored_mask: bool = False

    def input_counts(self) -> tuple[int, ...]:
        return (1, 2)

    def time_axis(self) -> int:
        return 2 if self.bidirectional else 3

    def width(self, x: Shape) -> int:
        return x[5 - self.time_axis()]

    def outputs(self, inputs: list[Shape]) -> list[Shape]:
        x = inputs[0]
        require(x[1] == 1, f"needs an input with one channel, not {spell(x)}")
        require(not (self.bidirectional and x[3] % 2), "bidirectional needs an even width")
        for shape in inputs[1:]:
            require_shape("c0", shape, (x[0], 1, 1, self.width(x)))
        return [x, x]

    def weights(self, inputs: list[Shape]) -> dict[str, Weight]:
        width = self.width(inputs[0])
        matrix = (width, 3 * width) if self.time_axis() == 2 else (3 * width, width)
        mask = {"dropout_mask": Weight("mask", (inputs[0][0], width))} if self.stored_mask else {}
        return {"weight": Weight("kernel", matrix), "bias": Weight("bias", (2 * width,)), **mask}


class SRUCellSpec(SRUSpec, frozen=True, kw_only=True):
    type = "sru_cell"
    lacks = ("bidirectional", "stored_mask")

    def time_axis(self) -> int:
        return 2

    def outputs(self, inputs: list[Shape]) -> list[Shape]:
        require(inputs[0][2] == 1, f"needs one step 1:1:D, not {spell(inputs[0])}")
        return super().outputs(inputs)
