"""Recording ten iterations of stacked GRUs and a dense layer, imports excluded."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks.timing import Row, race
from recorder import record
from recorder.framework import keras, tf

Size = tuple[int, int, int, int, int]  # batch, time, features, units, layers
SIZES: list[Size] = [
    (2, 2, 1, 2, 2),
    (4, 7, 5, 6, 2),
    (8, 20, 16, 32, 2),
    (32, 50, 64, 128, 2),
    (8, 20, 16, 32, 6),
]
UNTUNED: Size = (3, 11, 9, 17, 3)
METHOD = "nntrainer's method"


def _model(size: Size) -> list[Any]:
    stack = [keras.layers.GRU(size[3], return_sequences=True) for _ in range(size[4])]
    return [keras.Input(batch_shape=size[:3]), *stack, keras.layers.Dense(1)]


def _ours(size: Size, path: Path) -> None:
    record(_model(size), path, optimizer=keras.optimizers.SGD(0.1), loss_fn_str="mse")


def _two_passes_per_layer(size: Size, path: Path) -> None:
    """A persistent eager tape, asked once for each layer's gradients and once for its dx."""
    _, *layers = _model(size)
    x, label = tf.random.uniform(size[:3]), tf.random.uniform((*size[:2], 1))
    optimizer, loss_function = keras.optimizers.SGD(0.1), keras.losses.MeanSquaredError()
    with path.open("wb") as file:
        for _ in range(10):
            flow = [x]
            with tf.GradientTape(persistent=True) as tape:
                tape.watch(x)
                for layer in layers:
                    flow.append(layer(flow[-1]))
                loss = loss_function(label, flow[-1])
            weights = [weight for layer in layers for weight in layer.weights]
            gradients = [g for layer in layers for g in tape.gradient(loss, layer.weights)]
            dxs = [tape.gradient(loss, before) for before in flow[:-1]]
            optimizer.apply(gradients, weights)
            for tensor in (*flow, *dxs, *gradients, *weights, loss):
                file.write(tensor.numpy().tobytes())


def rows(folder: Path) -> Iterator[Row]:
    measured = []
    for size in (*SIZES, UNTUNED):
        contenders = (
            partial(method, size, folder / "recording.info")
            for method in (_ours, _two_passes_per_layer)
        )
        ours, theirs = race(*contenders, rounds=5 if size[1] < 10 else 1)
        name = "{},{},{},{} x {}".format(*size) + " (untuned)" * (size == UNTUNED)
        measured.append(Row(f"Recording, {name}", METHOD, ours, theirs, 0.5))
        yield measured[-1]
    ours, theirs = (geometric_mean(times) for times in zip(*(row[2:4] for row in measured[:-1])))
    yield Row("Recording, geometric mean of the five", METHOD, ours, theirs, 0.2)
