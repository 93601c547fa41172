"""`make honest`: random models, recorded with Keras and ported to PyTorch. None may fail.

Usage: python -m tools.honest COUNT [FIRST_SEED]
"""

import sys
from collections import Counter
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

import nntr
from nntr.errors import Diverged
from nntr.ui.report import report
from recorder.quiet import quietly
from tools.parallel import in_shares


def portable_model(random: Random) -> dict[str, Any]:
    """The keywords of `record()` for a chain that examples/pytorch/port.py can train."""
    from recorder.framework import keras

    keras.utils.clear_session(free_memory=False)
    layers, optimizers, pick = keras.layers, keras.optimizers, random.choice
    shape = (random.randint(1, 8), pick([1, 3, 10, 30, 200]), random.randint(1, 12))
    model = [keras.Input(batch_shape=shape)]
    for left in reversed(range(random.randint(1, 2))):
        kind = pick([layers.SimpleRNN, layers.LSTM, layers.GRU])
        options: dict[str, Any] = {"reset_after": pick([True, False])} if kind is layers.GRU else {}
        options |= {
            "activation": pick(["tanh", "tanh", "relu"]),
            "return_sequences": bool(left) or pick([True, False]),
        }
        model.append(kind(random.randint(2, 32), **options))
    model += [layers.Dense(random.randint(2, 16), "relu")] * pick([0, 1])
    rate = pick([0.001, 0.01, 0.03])
    return {
        "model": [*model, layers.Dense(random.randint(2, 8))],
        "loss_fn_str": pick(["mse", "cross_softmax", "cross_sigmoid"]),
        "optimizer": pick(
            [
                optimizers.SGD(10 * rate, pick([0.0, 0.9])),
                optimizers.Adam(rate),
                optimizers.RMSprop(rate),
            ]
        ),
        "seed": random.randint(0, 1 << 30),
    }


def portable_golden(random: Random, path: Path) -> tuple[Path, int]:
    """A golden, and how many models before it overflowed in Keras itself."""
    from recorder import record

    diverged = 0
    while True:
        try:
            return record(file_name=path, **portable_model(random)).info, diverged
        except Diverged:
            diverged += 1


def _run(share: slice, seeds: range) -> list[str]:
    outcomes = []
    with quietly(), TemporaryDirectory() as folder:
        import torch

        from examples.pytorch.port import train

        torch.set_num_threads(1)
        for seed in seeds[share]:
            golden, diverged = portable_golden(Random(seed), Path(folder, f"seed{seed}"))
            outcomes += ["diverged in Keras, and drawn again"] * diverged
            trace = train(golden)
            outputs = {name: array for name, array in trace.items() if name.endswith("/output")}
            for form, candidate in (("whole trace", trace), ("outputs alone", outputs)):
                result = nntr.verify(golden, candidate)
                outcomes.append(f"{form}: {result.status}")
                if result.status == "mismatch":
                    print(form, report(result), flush=True)
            golden.unlink()
    return outcomes


def main(count: int, first: int = 0) -> int:
    outcomes = Counter(in_shares(_run, range(first, first + count)))
    print(f"{count} random PyTorch ports")
    for outcome, number in sorted(outcomes.items()):
        print(f"{number:6} {outcome}")
    return int(any("mismatch" in outcome for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
