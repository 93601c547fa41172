"""A golden without its answers: only the inputs, labels and first weights are left in it."""

import shutil
from pathlib import Path

import numpy as np

from nntr.trace.base import Frame, MemoryTrace, Trace
from nntr.trace.info import write_info


def write_questions(golden: Trace, folder: Path) -> tuple[Path, Path]:
    """Write it and its INI into a new folder, under the golden's own name. Returns both paths."""
    folder.mkdir()
    path = folder / Path(golden.name).name
    frames = [_blanked(golden, iteration) for iteration in range(golden.iterations)]
    if golden.format == "info":
        with path.open("wb") as file:
            write_info(file, golden.graph, golden.initial, frames)
    elif golden.format == "named":
        from nntr.trace.named import write_named

        write_named(MemoryTrace(golden.name, golden.graph, golden.initial, frames), path)
    else:  # these files hold counts between their tensors
        shutil.copyfile(golden.name, path)
        with path.open("r+b") as file:
            for iteration, frame in enumerate(frames):
                for key, array in frame.items():
                    file.seek(golden.offset(iteration, key) or 0)
                    file.write(array.tobytes())
    assert golden.ini
    # NAME.ini may serve NAME.other.info. An INI of any other name is renamed to do so.
    ini = folder / golden.ini.name
    if not path.name.startswith(f"{golden.ini.stem}.") or ini.suffix != ".ini":
        ini = path.with_suffix(".ini")
    shutil.copyfile(golden.ini, ini)
    return path, ini


def _blanked(golden: Trace, iteration: int) -> Frame:
    """NaN, so that whatever a port copies or computes from an answer fails. It takes no memory."""
    graph = golden.graph
    feeds = {*graph.inputs, *graph.labels}
    if not graph.training:  # there, a call's input is stored as its input node's output
        feeds |= {graph.node(graph.slots[key].layer).outputs[0] for key in graph.inputs}
    return {
        key: array if key in feeds else np.broadcast_to(_nan(array.dtype), array.shape)
        for key, array in golden.frame(iteration).items()
    }


def _nan(dtype: np.dtype[np.generic]) -> np.generic:
    return np.result_type(dtype, np.float16).type(np.nan)
