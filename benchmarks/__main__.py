"""Usage: python -m benchmarks [commands] [inference] [steps] [recording] [scaling]"""

import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from threadpoolctl import threadpool_info

from benchmarks.timing import HEADER
from recorder.quiet import quietly


def main(groups: list[str]) -> None:
    missed = 0
    print(HEADER)
    with quietly(), TemporaryDirectory() as folder:
        for group in groups or ("commands", "inference", "steps", "recording", "scaling"):
            for row in import_module(f"benchmarks.{group}").rows(Path(folder)):
                missed += row.missed
                print(row, flush=True)
    blas = next(pool for pool in threadpool_info() if pool["user_api"] == "blas")
    kernel = f"{blas['internal_api']} on its {blas.get('architecture')} kernel"
    print(f"\n{missed} targets missed. NumPy ran {kernel}, with {blas['num_threads']} threads.")


main(sys.argv[1:])
