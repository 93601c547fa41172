"""Random goldens of the kinds that make a judge's allowances wide."""

from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from nntr.errors import Diverged

KINDS = ("ordinary", "chaotic", "saturated", "long", "raw-scale")
STEPS = {"chaotic": (30, 60, 100), "long": (200, 300)}
TOKENS = 11


def hard_golden(kind: str, random: Random, path: Path) -> Path:
    """Record a model of this kind. One that overflows in Keras itself is drawn again."""
    from recorder import record

    while True:
        try:
            return record(file_name=path, **_keywords(kind, random)).info
        except Diverged:
            continue


def _keywords(kind: str, random: Random) -> dict[str, Any]:
    from recorder.framework import keras

    keras.utils.clear_session(free_memory=False)
    layers, pick = keras.layers, random.choice
    values = np.random.default_rng(random.getrandbits(32))
    batch, steps = random.randint(1, 6), pick(STEPS.get(kind, (2, 3, 5, 10, 20)))
    if kind != "raw-scale" and random.random() < 0.2:
        x = values.integers(0, TOKENS, (batch, steps))
        stack = [
            keras.Input(batch_shape=x.shape, dtype="int32"),
            layers.Embedding(TOKENS, random.randint(2, 8), mask_zero=pick([True, False])),
        ]
    else:
        x = values.uniform(-1, 1, (batch, steps, random.randint(1, 8))).astype("float32")
        if kind == "raw-scale":
            x = 1000 + pick([10, 300]) * x
        stack = [keras.Input(batch_shape=x.shape)]

    # With no recurrent layer to bound it, a raw input reaches the loss at its own scale.
    depth = {"long": 1, "raw-scale": random.randint(0, 2)}.get(kind, random.randint(1, 2))
    stack += [_recurrent(layers, kind, random, last=n == depth - 1) for n in range(depth)]
    if not depth or pick([True, False]):
        stack.append(layers.Dense(random.randint(2, 12), pick(["relu", "tanh", "sigmoid"])))
    model = keras.Sequential([*stack, layers.Dense(random.randint(2, 6))])
    confident = kind == "saturated" and random.random() < 0.6
    _set_weights(model, kind, confident, random, values)

    losses = ["cross_softmax", "cross_sigmoid"] + ([] if confident else ["mse", "mse", "mae"])
    keywords = {
        "model": model,
        "x": x,
        "loss_fn_str": pick(losses),
        "optimizer": _optimizer(keras.optimizers, kind, random),
        "iteration": random.randint(2, 3) if kind in STEPS else pick([2, 3, 5, 10]),
        "seed": random.getrandbits(30),
    }
    if confident and pick([True, False]):
        keywords["y"] = _own_predictions(np.asarray(model(x)), keywords["loss_fn_str"])
    return keywords


def _recurrent(layers: Any, kind: str, random: Random, last: bool) -> Any:
    pick = random.choice
    layer = pick([layers.SimpleRNN, layers.GRU, layers.LSTM])
    options: dict[str, Any] = {"reset_after": pick([True, False])} if layer is layers.GRU else {}
    if kind in ("ordinary", "raw-scale"):
        options["activation"] = pick(["tanh", "tanh", "relu"])
    units = random.randint(12, 32) if kind == "chaotic" else random.randint(2, 16)
    return layer(units, return_sequences=not last or pick([True, False]), **options)


def _set_weights(model: Any, kind: str, confident: bool, random: Random, values: Any) -> None:
    """A matrix's gain is the factor by which it stretches a typical vector."""
    gains = {"kernel": 1.0, "recurrent_kernel": 0.8, "bias": 0.3, "embeddings": 2.0}
    if kind == "chaotic":
        gains["recurrent_kernel"] = random.choice([2.0, 4.0, 8.0])
    if kind == "saturated" and not confident:
        gains |= {"kernel": random.choice([5.0, 15.0]), "bias": random.choice([3.0, 8.0])}
    for weight in model.weights:
        inputs = 1 if weight.name == "bias" else weight.shape[0]
        weight.assign(values.normal(0, gains[weight.name] / inputs**0.5, weight.shape))
    if confident:
        head = model.layers[-1].kernel
        head.assign(head * random.choice([15.0, 40.0, 100.0]))


def _own_predictions(logits: Any, loss: str) -> Any:
    """The labels that a classifier gets right, as after training."""
    hits = logits > 0 if loss == "cross_sigmoid" else logits == logits.max(-1, keepdims=True)
    return hits.astype("float32")


def _optimizer(optimizers: Any, kind: str, random: Random) -> Any:
    pick = random.choice
    rate = pick([0.001, 0.01, 0.03])
    name = pick(["SGD", "SGD", "Adam", "AdamW", "RMSprop"])
    options: dict[str, Any] = pick([{}, {}, {}, {"clipnorm": 0.5}, {"global_clipnorm": 1.0}])
    if name == "SGD":
        rate *= pick([1e-4, 1.0]) if kind == "raw-scale" else 10
        options["momentum"] = pick([0.0, 0.9])
    if name == "AdamW":
        options["weight_decay"] = 0.1
    schedule = optimizers.schedules.ExponentialDecay(rate, 2, 0.5)
    return getattr(optimizers, name)(schedule if random.random() < 0.2 else rate, **options)
