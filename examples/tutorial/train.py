"""Stands in for your own training script: a GRU learns to continue a sine wave."""

import keras
import numpy as np

keras.utils.set_random_seed(0)
phases = np.random.default_rng(0).uniform(0, 2 * np.pi, (256, 1, 1))
waves = np.sin(phases + 0.4 * np.arange(13)[:, None])

model = keras.Sequential(
    [
        keras.Input((12, 1), name="signal"),
        keras.layers.GRU(8, name="gru"),
        keras.layers.Dense(1, name="head"),
    ]
)
model.compile(keras.optimizers.Adam(0.01), "mse")
model.fit(waves[:, :-1], waves[:, -1], epochs=5, verbose=0)
model.save("sine.keras")
