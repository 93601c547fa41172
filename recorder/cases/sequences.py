"""Revealing cases for the sequence layers: their options, directions, states and masks."""

from typing import Any

from recorder import oracles
from recorder.cases.base import (
    BATCH,
    STEPS,
    UNITS,
    Keywords,
    case,
    chain,
    head,
    layers,
    revealing,
    sequence,
    vector,
)
from recorder.framework import keras
from recorder.translate.context import Dialect

KINDS = {"rnn": layers.SimpleRNN, "gru": layers.GRU, "lstm": layers.LSTM}
PADDED_BATCH = 8  # rows with inner, leading, trailing, no and nothing but padding


def stock(kind: str, return_sequences: bool = True, **options: Any) -> Any:
    return KINDS[kind](UNITS, return_sequences=return_sequences, **{"name": kind} | options)


def _one(kind: str, **options: Any) -> Keywords:
    return chain(stock(kind, **options))


def _biases(kind: str, **options: Any) -> Keywords:
    cell = oracles.NntrainerCell(kind, UNITS, **options)
    return chain(layers.RNN(cell, return_sequences=True, name=kind))


def _frozen(kind: str) -> Keywords:
    return chain(layers.Dense(8, name="projection"), stock(kind, trainable=False))


def _bidirectional(kind: str, merge_mode: str = "concat", **options: Any) -> Keywords:
    return chain(layers.Bidirectional(stock(kind, **options), merge_mode, name=kind))


def _states(kind: str, both_ways: bool = False) -> Keywords:
    """From given states; the loss depends on the output and on every final state."""
    layer = stock(kind, return_state=True)
    layer = layers.Bidirectional(layer, name=kind) if both_ways else layer
    count = (2 if kind == "lstm" else 1) * (2 if both_ways else 1)
    x, initial = sequence(), [vector(f"state{n}", UNITS) for n in range(count)]
    y, *final = layer(x, initial_state=initial)
    joined = layers.Concatenate(name="states")(final) if count > 1 else final[0]
    return {"inputs": [x, *initial], "outputs": [head()(y), joined]}


def _masked(*stack: Any) -> Keywords:
    return chain(layers.Masking(name="masking"), *stack, batch=PADDED_BATCH, iteration=2)


def _dropout(kind: str) -> Keywords:
    cell = stock(kind).cell
    return chain(oracles.DropoutRNN(cell, 0.25, return_sequences=True, name=kind))


for _kind in KINDS:
    case(f"revealing/{_kind}", _one, _kind)
    case(f"revealing/{_kind}_last_step", _one, _kind, return_sequences=False)
    case(f"revealing/{_kind}_no_bias", _one, _kind, use_bias=False)
    case(f"revealing/{_kind}_relu", _one, _kind, activation="relu")
    case(f"revealing/{_kind}_go_backwards", _one, _kind, go_backwards=True)
    case(f"revealing/{_kind}_stateful", _one, _kind, stateful=True)
    case(f"revealing/{_kind}_frozen", _frozen, _kind)
    case(f"revealing/{_kind}_bidirectional", _bidirectional, _kind)
    case(f"revealing/{_kind}_states", _states, _kind)
    case(f"revealing/{_kind}_dropout", _dropout, _kind)
    case(f"revealing/{_kind}_masked", lambda kind: _masked(stock(kind)), _kind)

case("revealing/gru_reset_before", _one, "gru", reset_after=False)
case("revealing/gru_reset_before_no_bias", _one, "gru", reset_after=False, use_bias=False)
case("revealing/gru_reset_before_two_biases", _biases, "gru", reset_after=False)
case("revealing/gru_reset_after_one_bias", _biases, "gru", integrate_bias=True)
case("revealing/rnn_two_biases", _biases, "rnn")
case("revealing/lstm_two_biases", _biases, "lstm")
case(
    "revealing/gru_activations_exchanged",
    _one,
    "gru",
    activation="sigmoid",
    recurrent_activation="tanh",
)
case("revealing/lstm_swish", _one, "lstm", activation="swish")
case("revealing/gru_softplus", _one, "gru", activation="softplus")
case("revealing/rnn_leaky_relu", _one, "rnn", activation=oracles.leaky_relu)
case("revealing/rnn_linear", _one, "rnn", activation=None)
case("revealing/lstm_softsign", _one, "lstm", activation="softsign")
case("revealing/lstm_hard_sigmoid", _one, "lstm", recurrent_activation="hard_sigmoid")
case(
    "revealing/gru_hard_sigmoid_keras2",
    _one,
    "gru",
    recurrent_activation=oracles.hard_sigmoid_keras2,
)
case("revealing/bidirectional_sum", _bidirectional, "gru", "sum", reset_after=False)
case("revealing/bidirectional_mul", _bidirectional, "lstm", "mul")
case("revealing/bidirectional_ave", _bidirectional, "rnn", "ave")
case("revealing/bidirectional_final_state", _bidirectional, "lstm", return_sequences=False)
case("revealing/bidirectional_stateful", _bidirectional, "gru", stateful=True)
case("revealing/bidirectional_states", _states, "lstm", both_ways=True)


@revealing
def stacked() -> Keywords:
    middle = layers.LSTM(8, return_sequences=True, name="lstm")
    return chain(stock("gru"), middle, layers.SimpleRNN(9, name="rnn"))


@revealing
def bidirectional_last_row() -> Keywords:
    return chain(oracles.LastRowBidirectional(stock("lstm"), name="lstm"))


@revealing
def bidirectional_unmerged() -> Keywords:
    x = sequence()
    ahead, reverse = layers.Bidirectional(stock("gru"), None, name="gru")(x)
    return {"inputs": x, "outputs": [head()(ahead), reverse]}


@revealing
def masked_stack() -> Keywords:
    return _masked(stock("gru"), layers.LSTM(9, name="lstm"))


@revealing
def masked_mean_over_padding() -> Keywords:
    return _masked(stock("rnn")) | {"dialect": Dialect(mean_over_padding=True)}


@revealing
def masked_bidirectional() -> Keywords:
    return _masked(layers.Bidirectional(stock("gru"), name="gru"))


@revealing
def masked_go_backwards() -> Keywords:
    return _masked(stock("lstm", go_backwards=True))


@revealing
def masked_output_repeats() -> Keywords:
    """Flatten drops the mask, so the loss sees what the padded steps put out."""
    return _masked(stock("gru"), layers.Flatten(name="flat"))


@revealing
def masked_initial_state() -> Keywords:
    x, h = sequence(batch=PADDED_BATCH), vector("h", UNITS, PADDED_BATCH)
    y = stock("gru")(layers.Masking(-1.0, name="masking")(x), initial_state=[h])
    return {"inputs": [x, h], "outputs": head()(layers.Flatten(name="flat")(y)), "iteration": 2}


@revealing
def masked_tokens() -> Keywords:
    tokens = keras.Input(batch_shape=(BATCH, STEPS), dtype="int32", name="tokens")
    table = layers.Embedding(9, 4, mask_zero=True, name="embedding")
    model = [tokens, table, stock("lstm"), head(activation="softmax")]
    return {"model": model, "loss_fn_str": "sparse_categorical_crossentropy"}


@revealing
def masked_average() -> Keywords:
    return _masked(stock("rnn"), layers.GlobalAveragePooling1D(name="pool"))


@revealing
def encoder_decoder() -> Keywords:
    source, target = sequence("source"), keras.Input(batch_shape=(BATCH, 8, 9), name="target")
    _, *state = stock("lstm", False, return_state=True, name="encoder")(source)
    y = stock("lstm", name="decoder")(target, initial_state=state)
    return {"inputs": [source, target], "outputs": head()(y), "iteration": 2}


@revealing
def autoencoder() -> Keywords:
    repeat = layers.RepeatVector(STEPS, name="repeat")
    decoder = layers.GRU(8, return_sequences=True, name="decoder")
    model = [sequence(), stock("gru", False), repeat, decoder, layers.TimeDistributed(head())]
    return {"model": model, "loss_fn_str": "mae"}
