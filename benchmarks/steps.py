"""One training step, and a passing verdict: one recurrent layer's sequence output, mse and SGD."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import nntr
from benchmarks.timing import Row, Work, race
from nntr.parity.lockstep import numpy_run
from nntr.train.training import Training
from recorder import record
from recorder.framework import keras, tf

Size = tuple[int, int, int, int]  # batch, time, features, units
SMALL: list[Size] = [(2, 2, 4, 3), (8, 20, 16, 32)]
LARGE: list[Size] = [(32, 50, 64, 128), (64, 100, 128, 256)]
UNTUNED: list[Size] = [(5, 13, 7, 19), (48, 70, 90, 200)]
RATE = 0.1


def _keras_step(kind: str, units: int, x: Any, label: Any) -> Work:
    layer, optimizer = (
        getattr(keras.layers, kind)(units, return_sequences=True),
        keras.optimizers.SGD(RATE),
    )
    layer.build(x.shape)
    optimizer.build(layer.weights)
    x, label = tf.constant(x), tf.constant(label)

    @tf.function
    def step() -> Any:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(layer(x) - label))
        optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)
        return loss

    return step.get_concrete_function()


def _torch_step(kind: str, units: int, x: Any, label: Any) -> Work:
    module = getattr(torch.nn, kind)(x.shape[2], units, batch_first=True)
    optimizer, x, label = (
        torch.optim.SGD(module.parameters(), RATE),
        torch.tensor(x),
        torch.tensor(label),
    )

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(module(x)[0], label).backward()
        optimizer.step()

    return step


def _products(kind: str, size: Size) -> Work:
    """The six kinds of matrix product that a step cannot do without, into ready buffers."""
    batch, steps, features, units = size
    rows, columns = batch * steps, units * (4 if kind == "LSTM" else 3)
    random = np.random.default_rng(0)

    def product(m: int, k: int, n: int) -> list[Any]:
        return [random.random(shape, np.float32) for shape in ((m, k), (k, n), (m, n))]

    once = [product(rows, features, columns), product(rows, columns, features)]
    once += [product(features, rows, columns), product(units, rows, columns)]
    every = (
        once + [product(batch, units, columns)] * steps + [product(batch, columns, units)] * steps
    )
    return lambda: [np.matmul(*operands) for operands in every]


def _one(kind: str, size: Size, folder: Path) -> Iterator[Row]:
    layer = getattr(keras.layers, kind)(size[3], return_sequences=True)
    made = record(
        [keras.Input(batch_shape=size[:3]), layer],
        folder / "step",
        optimizer=keras.optimizers.SGD(RATE),
        loss_fn_str="mse",
    )
    golden, data = nntr.load(made.info), (size[3], made.x[0], made.y[0])
    training, feeds = Training(golden.graph, golden.initial), golden.feeds(0)
    ours, in_keras, in_torch, floor = race(
        lambda: training.step(feeds),
        _keras_step(kind, *data),
        _torch_step(kind, *data),
        _products(kind, size),
    )
    name = f"{kind} {','.join(map(str, size))}" + " (untuned)" * (size in UNTUNED)
    large = size[3] > 100
    yield Row(f"Step, {name}", "Keras in `tf.function`", ours, in_keras, 1 if large else 0.5)
    yield Row(f"Step, {name}", "PyTorch", ours, in_torch, 0.5 if size == SMALL[0] else None)
    if large:
        yield Row(f"Step, {name}", "its matrix products", ours, floor, 1.5)
        verdict, lockstep = race(
            lambda: nntr.assert_parity(made.info), lambda: deque(numpy_run(golden), 0), rounds=3
        )
        yield Row(f"Passing verdict, {name}", "the lockstep training alone", verdict, lockstep, 4)


def rows(folder: Path) -> Iterator[Row]:
    for size in SMALL + LARGE + UNTUNED:
        for kind in ("LSTM", "GRU"):
            yield from _one(kind, size, folder)
