"""`--export FILE.h`: the input and the weights as C arrays, for a microcontroller with no files."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from nntr.atomic import replacing, require_replaceable
from nntr.errors import require
from nntr.trace.base import Array, Trace
from nntr.trace.layouts import joined_inputs

SIGNATURE = "/* Exported by nntr-parity"
PER_LINE = 6


def export_header(trace: Trace, path: Path, force: bool) -> None:
    if not force:
        require_replaceable(path, "an earlier export", _is_header)
    with replacing(path) as [draft], draft.open("w", encoding="ascii", newline="\n") as file:
        file.writelines(f"{line}\n" for line in _lines(trace, _identifier(path.stem)))


def _is_header(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(SIGNATURE)) == SIGNATURE.encode()


def _identifier(text: str) -> str:
    """Users' names reach the header only through here, so none can become code."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")
    return name if name[:1].isalpha() else f"n{name}"


def _lines(trace: Trace, prefix: str) -> Iterator[str]:
    graph = trace.graph
    yield f"{SIGNATURE}: a golden's input, in Keras's layout, and its weights. */"
    yield f"#ifndef {prefix.upper()}_NNTR_H\n#define {prefix.upper()}_NNTR_H"
    if graph.carries_state:
        yield f"\n#define {prefix.upper()}_CALLS {trace.iterations} /* joined along time below */"
    arrays = dict(zip(graph.inputs, joined_inputs(trace)))
    arrays |= {key: trace.initial[key] for key in graph.labels + graph.weights}
    taken: set[str] = set()
    for key, array in arrays.items():
        require(np.isfinite(array).all(), f"{trace.name}: {key} has a value that is not finite")
        name = f"{prefix}_{_identifier(key)}"
        while name in taken:
            name += "_"
        taken.add(name)
        sizes = "".join(f"[{size}]" for size in array.shape)
        yield f"\nstatic const float {name}{sizes} ="
        yield from _braced(array, "", ";")
    yield "\n#endif"


def _braced(array: Array, indent: str, end: str) -> Iterator[str]:
    yield f"{indent}{{"
    if array.ndim > 1:
        for part in array:
            yield from _braced(part, f"{indent} ", ",")
    else:
        # Nine digits give back every float32 exactly.
        numbers = [f"{value:.8e}f," for value in array.tolist()]
        for start in range(0, len(numbers), PER_LINE):
            yield f"{indent} {' '.join(numbers[start : start + PER_LINE])}"
    yield f"{indent}}}{end}"
