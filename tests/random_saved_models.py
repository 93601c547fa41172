"""Seeded random models for either Keras, with nesting, sharing, freezing, masks and constants."""

from random import Random

import numpy as np

BATCH, STEPS, WIDTH, TOKENS = 4, 5, 3, 7


class RandomModel:
    """Every block maps (BATCH, STEPS, WIDTH) to the same, so that swapped weights still fit."""

    def __init__(self, library, seed):
        self.k, self.layers = library, library.layers
        self.random, self.values = Random(seed), np.random.default_rng(seed)
        self.shareable = []  # layers and models that a later block may call again
        self.made = 0
        source, h, self.mask, self.x = self.start()
        h = self.blocks(h, self.random.randint(2, 3), depth=0)
        outputs = [self.head(h)]
        if self.chance(0.2):
            outputs.append(self.block(h, depth=0))
        self.model = library.Model(source, outputs if len(outputs) > 1 else outputs[0])
        self.y = [self.uniform(BATCH, *y.shape[1:]) for y in outputs]
        self.model.set_weights([self.weight(w) for w in self.model.weights])
        rate = library.optimizers.schedules.ExponentialDecay(0.1, 1, 0.7)
        optimizer = library.optimizers.SGD(rate if self.chance(0.3) else 0.1)
        self.model.compile(optimizer, ["mse"] * len(outputs), jit_compile=False)

    def chance(self, probability):
        return self.random.random() < probability

    def uniform(self, *shape):
        return self.values.uniform(-1, 1, shape).astype("float32")

    def weight(self, variable):
        values = 0.7 * self.uniform(*variable.shape)
        return np.abs(values) + 0.5 if "variance" in variable.name else values

    def name(self):
        """Names do not sort in the order of the layers."""
        self.made += 1
        return f"{self.random.choice('abcxyz')}{self.made}"

    def options(self):
        return {"name": self.name(), "trainable": not self.chance(0.2)}

    def start(self):
        """The input, the first sequence, a function that gives its mask, and the batch."""
        kind = self.random.choice(["plain", "tokens", "tokens", "masking"])
        if kind == "tokens":
            source = self.k.Input((STEPS,), batch_size=BATCH, dtype="int32")
            x = self.values.integers(1, TOKENS, (BATCH, STEPS)).astype("int32")
            first = self.layers.Embedding(TOKENS, WIDTH, mask_zero=True, **self.options())
        else:
            source = self.k.Input((STEPS, WIDTH), batch_size=BATCH)
            x, first = self.uniform(BATCH, STEPS, WIDTH), self.layers.Masking(name=self.name())
        if kind == "plain":
            return source, source, None, x
        x[0, :2] = x[1, 2] = x[2, -2:] = 0
        return source, first(source), lambda: first.compute_mask(source), x

    def blocks(self, h, count, depth):
        for _ in range(count):
            h = self.block(h, depth)
        return h

    def block(self, h, depth):
        kinds = ["layer"] * 5 + ["merge", "again", "again", "state"] + ["nested"] * 3 * (depth < 2)
        kinds += ["given mask"] * 3 * (depth == 0 and self.mask is not None)
        kind = "constant" if self.chance(0.02) else self.random.choice(kinds)
        if kind == "constant":
            return self.constant(h)
        if kind == "merge":
            if self.chance(0.5):
                return self.layers.Add()([h, self.layer()(h)])
            joined = self.layers.Concatenate()([self.layer()(h), h])
            return self.layers.Dense(WIDTH, **self.options())(joined)
        if kind == "state":
            given = self.mask_argument() if depth == 0 and self.chance(0.5) else {}
            state = self.layers.SimpleRNN(WIDTH, **self.options())(h)
            gru = self.layers.GRU(WIDTH, return_sequences=True, **self.options())
            return gru(h, initial_state=state, **given)
        if kind == "given mask":
            h = self.layers.Conv1D(WIDTH, 3, padding="same", **self.options())(h)
            return self.recurrent()(h, **self.mask_argument())
        if kind == "again" and self.shareable:
            return self.random.choice(self.shareable)(h)
        made = self.nested(depth) if kind == "nested" else self.layer()
        h = made(h)
        if not any("variance" in weight.name for weight in made.weights):
            self.shareable.append(made)
        return h

    def mask_argument(self):
        return {"mask": self.mask()} if self.mask else {}

    def constant(self, h):
        if self.chance(0.5):
            return self.layers.Add()([h, self.tensor(self.uniform(BATCH, STEPS, WIDTH))])
        gru = self.layers.GRU(WIDTH, return_sequences=True)
        return gru(h, initial_state=[self.tensor(self.uniform(BATCH, WIDTH))])

    def tensor(self, array):
        return (self.k.ops.array if hasattr(self.k, "ops") else self.k.backend.constant)(array)

    def recurrent(self):
        kind = self.random.choice([self.layers.GRU, self.layers.LSTM, self.layers.SimpleRNN])
        layer = kind(WIDTH, return_sequences=True, **self.options())
        if self.chance(0.25):
            return self.layers.Bidirectional(layer, "sum", **self.options())
        if self.chance(0.15):
            cell = self.layers.GRUCell(WIDTH, **self.options())
            return self.layers.RNN(cell, return_sequences=True, **self.options())
        return layer

    def layer(self):
        kind = self.random.choice(["dense"] * 4 + ["recurrent"] * 2 + ["wrapped", "conv", "norm"])
        if kind == "recurrent":
            return self.recurrent()
        if kind == "conv":
            return self.layers.Conv1D(WIDTH, 2, padding="causal", **self.options())
        if kind == "norm":
            return self.layers.BatchNormalization(momentum=0.8, **self.options())
        dense = self.layers.Dense(WIDTH, "tanh", **self.options())
        return self.layers.TimeDistributed(dense, **self.options()) if kind == "wrapped" else dense

    def nested(self, depth):
        source = self.k.Input((STEPS, WIDTH), batch_size=BATCH)
        if self.chance(0.5):
            model = self.k.Sequential([source, self.layer(), self.layer()], name=self.name())
        else:
            model = self.k.Model(source, self.blocks(source, 2, depth + 1), name=self.name())
        if self.chance(0.4):
            model.trainable = False
            if self.chance(0.7):  # fine-tuning
                model.layers[-1].trainable = True
        return model

    def head(self, h):
        kind = self.random.choice(["sequence", "last step", "average"])
        given = self.mask_argument() if self.chance(0.3) else {}
        if kind == "last step":
            h = self.layers.SimpleRNN(WIDTH, **self.options())(h, **given)
        elif kind == "average":
            h = self.layers.GlobalAveragePooling1D()(h, **given)
        return self.layers.Dense(2, name="head")(h)
