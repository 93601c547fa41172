"""The keywords of `record()`. docs/recording.md describes them."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from recorder.translate.context import Dialect


class RecordOptions(Struct, frozen=True, kw_only=True):
    inputs: Any = None
    outputs: Any = None
    train: bool = True
    optimizer: Any = None
    loss_fn_str: Any = None
    loss_weights: Any = None
    iteration: int = 10
    input_shape: Any = None
    label_shape: Any = None
    is_onehot: bool | None = None
    x: Any = None
    y: Any = None
    data: Mapping[str, Any] | str | os.PathLike[str] | None = None
    seed: int = 0
    batch: int | None = None
    time: int | None = None
    calls: int | None = None
    keep_weights: bool = True
    drop_constraints: bool = False
    force: bool = False
    dialect: Dialect | None = None  # of the Keras that saved the model
    changes: Sequence[str] = ()  # made before the call, for the INI's comments
    starting: Callable[[int, int], object] | None = None  # gets the iterations, and the bytes
    progress: Callable[[], object] | None = None  # called after each iteration
