"""`make fuzz`: record random models with Keras, and verify each.

Usage: python -m tools.fuzz COUNT [FIRST_SEED]
"""

import sys
from collections import Counter
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import nntr
from nntr.errors import Diverged
from nntr.ui.report import report
from recorder.quiet import quietly
from tools.parallel import in_shares


def _run(share: slice, seeds: range) -> list[str]:
    outcomes = []
    with quietly(), TemporaryDirectory() as folder:
        from recorder import record
        from tools.random_models import random_model

        for seed in seeds[share]:
            keywords = random_model(Random(seed))
            kind = "inference" if seed % 3 == 2 else "training"  # of a stateful model, a stream
            try:
                recording = record(
                    file_name=Path(folder, f"seed{seed}"), train=kind == "training", **keywords
                )
            except nntr.InputError as error:
                outcomes.append("diverged in Keras" if isinstance(error, Diverged) else "refused")
                print(f"seed {seed}: {error}", flush=True)
                continue
            result = nntr.verify(recording.info)
            kind = "stream" if kind == "inference" and result.iterations > 1 else kind
            outcomes.append(f"{kind}: {result.status}")
            if result.status == "mismatch":
                print(report(result), flush=True)
    return outcomes


def main(count: int, first: int = 0) -> int:
    outcomes = Counter(in_shares(_run, range(first, first + count)))
    print(f"{count} random models")
    for outcome, number in sorted(outcomes.items()):
        print(f"{number:6} {outcome}")
    return int(any(outcome.endswith(("mismatch", "refused")) for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
