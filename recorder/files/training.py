"""The loss and the optimizer that a saved model was compiled with, if they are Keras's own."""

from collections.abc import Iterator
from typing import Any

from nntr.errors import InputError, require
from recorder import oracles
from recorder.files.description import (
    Entry,
    class_name,
    dtype_name,
    is_stock,
    label,
    unknown_entry_keys,
    unknown_keys,
)
from recorder.files.objects import Factory
from recorder.framework import keras
from recorder.translate.context import keras_errors
from recorder.translate.losses import choose
from recorder.translate.optimizers import SCHEDULES, STOCK_OPTIMIZERS

_LOSS_FUNCTIONS = (
    "mean_squared_error", "mean_absolute_error", "binary_crossentropy", "categorical_crossentropy",
    "sparse_categorical_crossentropy",
)  # fmt: skip
_LOSS_CLASSES = tuple(name.title().replace("_", "") for name in _LOSS_FUNCTIONS)
_LOSS_NAMES = (*_LOSS_FUNCTIONS, *_LOSS_CLASSES, "mse", "MSE", "mae", "MAE", "bce", "BCE")
# `choose` refuses the values of these that it does not implement.
_LOSS_OPTIONS = (
    "name", "dtype", "fn", "reduction", "from_logits", "axis", "label_smoothing", "ignore_class",
)  # fmt: skip


def unknown_losses(saved: Any) -> Iterator[str]:
    """Of one loss, or a list or dict of them, those that we cannot run."""
    if isinstance(saved, list) or (isinstance(saved, dict) and "class_name" not in saved):
        for entry in filter(None, saved.values() if isinstance(saved, dict) else saved):
            yield from unknown_losses(entry)
    elif not _is_keras_loss(saved):
        yield label(saved)
    elif isinstance(saved, dict):
        yield from unknown_entry_keys(saved)
        if saved["class_name"] != "function":
            yield from unknown_keys(saved["config"], _LOSS_OPTIONS)
        try:
            choose(saved)
        except InputError as error:
            yield str(error).partition("; the nearest")[0]


def _is_keras_loss(saved: Any) -> bool:
    if not isinstance(saved, dict):
        return saved in _LOSS_NAMES
    config = saved["config"]
    if saved["class_name"] == "function":
        # Some versions put every function in `builtins`, under the name that its `def` has.
        if saved.get("module") == "builtins":
            return config in _LOSS_FUNCTIONS
        return is_stock(saved) and config in _LOSS_NAMES
    if class_name(saved) not in _LOSS_CLASSES:
        return False
    function = _LOSS_FUNCTIONS[_LOSS_CLASSES.index(class_name(saved))]
    wrapped = config.get("fn", function)
    same = label(wrapped).removeprefix("builtins.") == function
    return same and dtype_name(config.get("dtype")) == "float32"


def make_optimizer(entry: Any, factory: Factory) -> Any:
    if isinstance(entry, str):
        named = STOCK_OPTIMIZERS.get(entry.lower())
        entry = {"class_name": named.__name__ if named else entry, "config": {}}
    name = class_name(entry)
    if factory.version.major == 2:  # from 2.11 on, it saved its own optimizers as Custom>NAME
        name = name.removeprefix("Custom>")
    kind: Any = STOCK_OPTIMIZERS.get(name.lower())
    require(kind and kind.__name__ == name, f"the optimizer {name} is not implemented")
    _require_known_keys(entry)
    options = factory.options({"class_name": name, "config": entry["config"]})
    if options.pop("epsilon_outside", False):
        kind = oracles.EpsilonOutsideRMSprop
    for option in options.keys() - kind().get_config().keys():
        raise InputError(f"{name}: {option}={label(options[option])} is not implemented")
    options = {key: value for key, value in options.items() if value is not None and key != "name"}
    with keras_errors():
        if isinstance(options.get("learning_rate"), dict):
            options["learning_rate"] = _schedule(options["learning_rate"])
        return kind(**options)


def _schedule(entry: Entry) -> Any:
    name = class_name(entry)
    require(name in SCHEDULES, f"the schedule {name} is not implemented")
    _require_known_keys(entry)
    return getattr(keras.optimizers.schedules, name)(**entry["config"] | {"name": name})


def _require_known_keys(entry: Entry) -> None:
    for key in unknown_entry_keys(entry):
        raise InputError(f"{class_name(entry)}: {key} is not implemented")
