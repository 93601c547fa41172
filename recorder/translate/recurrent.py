"""Sequence layers, cells, GRUBlockCell and SRU."""

from operator import itemgetter
from typing import Any

from nntr.errors import InputError, require
from nntr.spec import recurrent
from nntr.spec.registry import LAYER_SPECS
from recorder import oracles
from recorder.framework import KerasLayer, keras
from recorder.oracles.dropout import MaskBesideInput
from recorder.translate import masks
from recorder.translate.context import Context, translates
from recorder.translate.options import (
    DROPOUT_OPTIONS,
    activation_keys,
    layer_keys,
)
from recorder.translate.plan import SEQUENCE, KerasWeight, Value, natural

LONGEST_UNROLLED = 6  # past this many steps, tracing a loop is quicker than tracing every step
_STOCK_CELLS = {
    keras.layers.SimpleRNNCell: "rnn",
    keras.layers.GRUCell: "gru",
    keras.layers.LSTMCell: "lstm",
}
_CELL_OPTIONS = "units use_bias reset_after kind integrate_bias"
_LOOP_OPTIONS = "return_sequences return_state go_backwards stateful zero_output_for_mask"
VECTOR = natural(2)


def _cell_keys(c: Context, owner: KerasLayer, cell: KerasLayer) -> tuple[str, dict[str, Any]]:
    """The cell's kind, and its INI keys."""
    cell = cell.cell if isinstance(cell, MaskBesideInput) else cell
    keys = {"unit": getattr(cell, "units", 0)} | layer_keys(cell) | {"name": owner.name}
    if type(cell) is oracles.NntrainerCell:
        kind, keys["integrate_bias"] = cell.kind, cell.integrate_bias
    elif type(cell) in _STOCK_CELLS:
        kind = _STOCK_CELLS[type(cell)]
        keys["integrate_bias"] = kind != "gru" or not cell.reset_after
        keys["disable_bias"] = not cell.use_bias
        gates = {} if kind == "rnn" else {"recurrent_activation": cell.recurrent_activation}
        keys |= activation_keys(hidden_state_activation=cell.activation, **gates)
        require("softmax" not in keys.values(), "activation=softmax is not implemented in a cell")
        for option in DROPOUT_OPTIONS:
            if c.training and (rate := getattr(cell, option)):
                c.plan.note(f"{owner.name}: {option}={rate:g} is off, so that the run repeats.")
    else:
        raise InputError(f"{type(cell).__name__} is not implemented as a cell")
    return kind, keys | ({"reset_after": cell.reset_after} if kind == "gru" else {})


def _cell_weights(cell: KerasLayer) -> list[KerasWeight]:
    weights = [KerasWeight(variable) for variable in cell.weights]
    if len(weights) == 3 and len(weights[2].variable.shape) == 2:  # two biases, as rows
        return weights[:2] + [KerasWeight(weights[2].variable, itemgetter(row)) for row in (0, 1)]
    return weights


def _masks(layer: KerasLayer) -> list[KerasWeight]:
    return [KerasWeight(mask) for mask in getattr(layer, "masks", ())]


def _directions(layer: KerasLayer) -> list[KerasLayer]:
    if isinstance(layer, keras.layers.Bidirectional):
        return [layer.forward_layer, layer.backward_layer]
    return [layer]


def _loop_keys(
    c: Context, owner: KerasLayer, rnn: KerasLayer, masked: bool
) -> tuple[str, dict[str, Any]]:
    require(isinstance(rnn, keras.layers.RNN), f"{type(rnn).__name__} is no recurrent layer")
    kind, keys = _cell_keys(c, owner, rnn.cell)
    keys |= {option: bool(getattr(rnn, option)) for option in _LOOP_OPTIONS.split()}
    keys["zero_output_for_mask"] &= masked
    if isinstance(rnn, oracles.DropoutRNN):
        keys |= {"dropout_rate": rnn.rate, "stored_mask": True}
    return kind, keys


@translates(
    *("SimpleRNN", "GRU", "LSTM", "RNN", "Bidirectional"),
    *(oracles.DropoutRNN, oracles.LastRowBidirectional),
    options=f"{_CELL_OPTIONS} {_LOOP_OPTIONS} cell rate layer backward_layer merge_mode",
)
def sequence(c: Context, layer: KerasLayer, inputs: list[Value]) -> list[Value]:
    require(len(inputs[0].shape) == 3, f"needs (batch, time, features), not {inputs[0].shape}")
    x, *states = map(c.plan.arranged, inputs)
    mask = masks.obeyed_beside_state(c, layer, x) if states else masks.obeyed(c, x)
    (kind, keys), *reverse = (_loop_keys(c, layer, rnn, bool(mask)) for rnn in _directions(layer))
    if reverse:
        mirrored = not keys["go_backwards"] and reverse == [(kind, keys | {"go_backwards": True})]
        require(
            mirrored, "a backward_layer that does not mirror the forward one is not implemented"
        )
        keys |= {"bidirectional": True, "merge_mode": layer.merge_mode or "none"}
        if isinstance(layer, oracles.LastRowBidirectional):
            keys["return_sequences"] = False
        elif not keys["return_sequences"]:
            keys["last_output"] = "final_state"
    output_mask = masks.after_loop(c, layer, x) if keys["return_sequences"] else ()
    if keys["zero_output_for_mask"] and any(
        rnn.unroll and rnn.go_backwards for rnn in _directions(layer)
    ):
        c.plan.note(f"{layer.name} is not unrolled, because Keras then zeroes the wrong steps.")

    replica = c.replica(layer, x.shape)
    rnns = _directions(replica)
    for each in (replica, *rnns):
        # The plan hands each layer its mask, so Keras need not pass one on, nor warn that it won't.
        each.supports_masking, each.compute_mask = True, lambda inputs, mask: None
    for rnn in rnns:
        # Unrolled, Keras zeroes the wrong steps of a masked backward pass.
        rnn.unroll, rnn.use_cudnn = x.shape[1] <= LONGEST_UNROLLED and not mask, False
    weights = [weight for rnn in rnns for weight in _cell_weights(rnn.cell) + _masks(rnn)]
    weights += [KerasWeight(state) for rnn in rnns if rnn.stateful for state in rnn.states]

    spec = LAYER_SPECS[kind](mask_from=mask, **keys)  # type: ignore[call-arg]
    shapes = spec.outputs([value.stored_shape for value in (x, *states)])
    sequences = keys["return_sequences"] * (2 if keys.get("merge_mode") == "none" else 1)
    outputs = [
        ((batch, steps, width), SEQUENCE) if n < sequences else ((batch, width), VECTOR)
        for n, (batch, _, steps, width) in enumerate(shapes)
    ]

    def run(xs: list[Any], mask: Any) -> Any:
        return replica(xs[0], mask=mask, **{"initial_state": xs[1:]} if states else {})

    ys = c.plan.add(spec, run, [x, *states], outputs, weights)
    return [y._replace(mask=output_mask) if n < sequences else y for n, y in enumerate(ys)]


@translates(
    *_STOCK_CELLS,
    *(oracles.NntrainerCell, oracles.DropoutCell, oracles.ZoneoutCell, MaskBesideInput),
    options=f"{_CELL_OPTIONS} cell rate rates steps",
)
def single_step(c: Context, layer: KerasLayer, inputs: list[Value]) -> list[Value]:
    inputs = list(map(c.plan.arranged, inputs))
    wraps = isinstance(layer, oracles.DropoutCell | oracles.ZoneoutCell)
    kind, keys = _cell_keys(c, layer, layer.cell if wraps else layer)
    kind, step = f"{kind}cell", {"timestep": c.call.keywords.get("timestep", 0)} if wraps else {}
    if isinstance(layer, oracles.DropoutCell):
        keys |= {"dropout_rate": layer.rate, "stored_mask": True, "max_timestep": layer.steps}
    elif isinstance(layer, oracles.ZoneoutCell):
        kind = "zoneout_lstmcell"
        keys |= {"test": True, "max_timestep": layer.steps}
        keys |= dict(zip(("hidden_state_zoneout_rate", "cell_state_zoneout_rate"), layer.rates))
    replica = c.replica(layer, inputs[0].shape)
    spec = LAYER_SPECS[kind](**keys | step)
    state = ((inputs[0].shape[0], keys["unit"]), VECTOR)
    ys = c.plan.add(
        spec,
        lambda xs, mask: replica(xs[0], xs[1:], **step)[1],
        inputs,
        [state] * (2 if "lstm" in kind else 1),
        _cell_weights(replica.cell if wraps else replica) + _masks(replica),
    )
    return [ys[0], *ys]  # a Keras cell returns its output, then its states


@translates(oracles.TimestepGRUCell, options="units steps")
def timestep_cell(c: Context, layer: KerasLayer, inputs: list[Value]) -> list[Value]:
    x, *state = inputs
    earlier = [call for call in c.flat.calls[: c.flat.calls.index(c.call)] if call.layer is layer]
    require(
        c.call.inputs[1:] == (earlier[-1].outputs if earlier else []),
        "its state must be its own output of the step before",
    )
    replica = c.replica(layer, x.shape)
    keys = layer_keys(layer)
    keys["timestep"] = len(earlier)
    spec = recurrent.TimestepGRUCellSpec(unit=layer.units, max_timestep=layer.steps, **keys)
    output = ((x.shape[0], layer.units), VECTOR)
    given = [c.plan.arranged(x), *state]
    ys = c.plan.add(
        spec, lambda xs, mask: replica(xs[0], xs[1:]), given, [output], _cell_weights(replica.cell)
    )
    return ys


@translates(oracles.GRUBlockCell, options="units")
def block_cell(c: Context, layer: KerasLayer, inputs: list[Value]) -> list[Value]:
    x, h = map(c.plan.arranged, inputs)
    replica = c.replica(layer, x.shape)
    spec = recurrent.GRUBlockCellSpec(unit=layer.units, **layer_keys(layer))
    return c.plan.add(
        spec,
        lambda xs, mask: replica(*xs[:2], probes=xs[2:]),
        [x, h],
        [(h.shape, VECTOR)] * 4,
        list(map(KerasWeight, replica.weights)),
    )


@translates(oracles.SRU, oracles.SRUCell, options="bidirectional masked")
def sru(c: Context, layer: KerasLayer, inputs: list[Value]) -> list[Value]:
    require(not inputs[0].mask, "a padding mask is not implemented")
    keys = layer_keys(layer)
    spec: recurrent.SRUSpec = recurrent.SRUCellSpec(**keys)
    axes = VECTOR
    if isinstance(layer, oracles.SRU):
        spec = recurrent.SRUSpec(
            bidirectional=layer.bidirectional, stored_mask=layer.masked, **keys
        )
        axes = SEQUENCE if layer.bidirectional else (None, 2, 1)
    x, states = c.plan.arranged(inputs[0], axes), map(c.plan.arranged, inputs[1:])
    replica = c.replica(layer, x.shape)
    weights = list(map(KerasWeight, replica.weights))
    return c.plan.add(
        spec, lambda xs, mask: replica(*xs), [x, *states], [(x.shape, axes)] * 2, weights
    )
