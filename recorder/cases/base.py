"""How a case is declared and recorded."""

import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from recorder.framework import keras
from recorder.run.recording import Recording, record

Keywords = dict[str, Any]  # of record()
CASES: dict[str, Callable[[], Keywords]] = {}  # by path under goldens/, without the suffix
layers = keras.layers
# All different and at least 3, so that no swapped axis and no lost term can pass.
BATCH, STEPS, FEATURES, UNITS, CLASSES = 3, 5, 4, 6, 7
IMAGE = (BATCH, 5, 6, 4)


def case(path: str, build: Callable[..., Keywords], *args: Any, **keywords: Any) -> None:
    assert path not in CASES, path
    CASES[path] = partial(build, *args, **keywords)


def revealing(build: Callable[[], Keywords]) -> None:
    """Declare a case named after its function."""
    case(f"revealing/{build.__name__}", build)


def sequence(name: str = "input", batch: int = BATCH, features: int = FEATURES) -> Any:
    return keras.Input(batch_shape=(batch, STEPS, features), name=name)


def vector(name: str, width: int, batch: int = BATCH) -> Any:
    return keras.Input(batch_shape=(batch, width), name=name)


def head(**options: Any) -> Any:
    return layers.Dense(CLASSES, name="head", **options)


def chain(*stack: Any, batch: int = BATCH, **keywords: Any) -> Keywords:
    """A sequence input, these layers, and a dense head."""
    return {"model": [sequence(batch=batch), *stack, head()], **keywords}


def image_chain(*stack: Any, **keywords: Any) -> Keywords:
    model = [keras.Input(batch_shape=IMAGE, name="input"), *stack, layers.Flatten(), head()]
    return {"model": model, "iteration": 2, **keywords}


def case_keywords(path: str) -> Keywords:
    keras.utils.clear_session(free_memory=False)  # so that unnamed layers get the same names
    defaults = {"optimizer": keras.optimizers.SGD(0.1), "loss_fn_str": "mse", "iteration": 3}
    return defaults | {"seed": zlib.crc32(path.encode()), "keep_weights": False} | CASES[path]()


def record_case(path: str, folder: Path) -> Recording:
    return record(file_name=folder / f"{path}.info", **case_keywords(path))
