"""`make docs`: the catalogue page, from the faults' docstrings.

Usage: python -m tools.fault_table FILE
"""

import sys
from itertools import groupby
from pathlib import Path

from nntr.faults.catalogue import FAULTS

INTRODUCTION = """# Fault catalogue

The {count} mistakes that `nntr verify` can name and `nntr mutate` injects. Most stand for many
spellings: every order of the gates, every truncation length, any constant factor.
[Diagnosis](diagnosis.md) explains how a cause is chosen. `make docs` writes this page from the
docstrings in `nntr/faults/catalogue/`.
"""


def page() -> str:
    lines = [INTRODUCTION.format(count=len(FAULTS))]
    by_module = sorted(FAULTS, key=lambda fault: fault.__module__)
    for module, faults in groupby(by_module, lambda fault: fault.__module__):
        lines += [f"## {(sys.modules[module].__doc__ or '').rstrip('.')}\n"]
        lines += ["| Id | Mistake | Fix | A case needs |", "|---|---|---|---|"]
        lines += [f"| `{fault.id}` | {' | '.join(fault.sentences())} |" for fault in faults]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(page(), encoding="utf-8")
