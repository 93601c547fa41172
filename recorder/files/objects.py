"""Make Keras layers from saved options, through their constructors alone."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from nntr.errors import InputError, require
from recorder import oracles
from recorder.files.description import (
    Entry,
    class_name,
    dtype_name,
    label,
    plain,
    unknown_entry_keys,
    unknown_keys,
)
from recorder.files.saved import Version
from recorder.files.versions import ACTIVATIONS_SINCE, OLD_HARD_SIGMOID, Config, modernize
from recorder.framework import keras
from recorder.translate.allow_list import OFF, OPTION_RULES
from recorder.translate.context import TRANSLATIONS, keras_errors
from recorder.translate.model import problems
from recorder.translate.options import (
    ACTIVATION_OPTIONS,
    INI_ACTIVATIONS,
    NESTED,
    PENALTY_FACTORS,
    nested,
    trains,
)

_STOCK_CLASSES = {
    kind.__name__: kind for kind in TRANSLATIONS if kind.__module__.startswith("keras.")
}
# Keras's own names only. In a file, any other name is a function of the user's.
_SAVED_ACTIVATIONS = {f.__name__: f for f in INI_ACTIVATIONS if f.__module__.startswith("keras.")}
_SAVED_ACTIVATIONS |= {
    "swish": keras.activations.silu,
    OLD_HARD_SIGMOID: oracles.hard_sigmoid_keras2,
}
_PENALTIES = {kind.__name__: factors for kind, factors in PENALTY_FACTORS.items()}
_OLD_NORMALIZATION = {"fused_axes", "sample_variance"}  # options that versions.py adds


class Factory:
    """Collects what it must refuse in `refused`, so that the user hears all of it at once."""

    def __init__(self, version: Version) -> None:
        self.version = version
        self.refused: list[str] = []
        self.notes: list[str] = []
        self.constraints: set[str] = set()
        self._shared: dict[Any, Any] = {}  # by the id that a file gives an object it lists twice

    def refuse(self, name: str, causes: Iterable[str]) -> None:
        self.refused += [f"{name}: {cause}" for cause in causes]

    @contextmanager
    def refusing(self, name: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.refuse(name, [str(error)])

    def options(self, entry: Entry) -> Config:
        saved = {key: plain(value) for key, value in entry["config"].items()}
        return modernize(class_name(entry), saved, self.version, self.notes)

    def first_of_its_id(self, entry: Entry) -> bool:
        key = entry.get("shared_object_id")
        return key is None or self._shared.setdefault(key, entry) is entry

    def dtype_problems(self, saved: Any) -> list[str]:
        name = dtype_name(saved)
        if "_from_" in name:
            return [f"weights that are quantized to {name.partition('_from_')[0]}"]
        # In Keras 2 a layer's dtype may be that of the token ids that it reads.
        of_tokens = self.version.major == 2 and name.startswith(("int", "uint"))
        return [] if name == "float32" or of_tokens else [f"dtype={name}"]

    def layer(self, entry: Entry) -> Any:
        """Raises InputError with all the options that are not implemented."""
        key = entry.get("shared_object_id")
        if key in self._shared:
            return self._shared[key]
        layer = self._construct(entry)
        self.refuse(layer.name, problems(layer))
        if key is not None:
            self._shared[key] = layer
        return layer

    def _construct(self, entry: Entry) -> Any:
        name = class_name(entry)
        require(name in _STOCK_CLASSES, name)
        options = self.options(entry)
        unknown = self.dtype_problems(options.pop("dtype", None))
        if unknown:
            options.pop("quantization_config", None)  # which would only say it again
        kind: Any = _STOCK_CLASSES[name]
        accepted = {*inspect.signature(kind.__init__).parameters, "name"} - {"self", "kwargs"}
        if name == "BatchNormalization" and options.keys() & _OLD_NORMALIZATION:
            kind = oracles.Keras2BatchNormalization
            accepted |= _OLD_NORMALIZATION
        elif issubclass(kind, keras.layers.RNN):
            accepted.add("zero_output_for_mask")  # LSTM, GRU and SimpleRNN take it in **kwargs
        keywords: Config = {}
        for option, value in options.items():
            rule = OPTION_RULES.get(option)
            if option.endswith("_constraint"):
                self.constraints |= {label(value)} if value else set()
            elif option.endswith("_initializer"):  # the file has the weights
                keywords |= {option: "zeros"} if option in accepted else {}
            elif option in ("batch_shape", "trainable") or (rule and rule.skipped_in_files):
                continue
            elif option in accepted:
                try:
                    keywords[option] = self._argument(option, value)
                except InputError as error:
                    unknown.append(str(error))
            elif value or rule is not OFF:
                unknown.append(f"{label(option)}={label(value)}")
        require(not unknown, ", ".join(unknown))
        keywords["name"] = str(keywords.get("name", name)).replace("/", "_")
        with keras_errors():
            layer = kind(**keywords)
        if not self._trains(layer, options.get("trainable") is not False):
            layer.trainable = False
        return layer

    def _trains(self, layer: Any, own_flag: bool) -> bool:
        """A wrapper's own flag counts in Keras 2. In Keras 3, only the inner layer's does."""
        if not nested(layer) or (self.version.major == 2 and not own_flag):
            return own_flag
        return trains(layer)

    def _argument(self, option: str, value: Any) -> Any:
        refusal = f"{option}={label(value)}"
        if value is None:
            return None
        if isinstance(value, dict) and "class_name" in value:
            require(not any(unknown_entry_keys(value)), ", ".join(unknown_entry_keys(value)))
        rectifier = isinstance(value, dict) and value.get("class_name") in ("LeakyReLU", "ReLU")
        if option in NESTED or (option in ACTIVATION_OPTIONS and rectifier):
            return self._construct(value)
        if option in ACTIVATION_OPTIONS:
            require(isinstance(value, str) and value in _SAVED_ACTIVATIONS, refusal)
            known = self.version.number >= ACTIVATIONS_SINCE.get(value, ())
            require(known, f"{refusal}, a function that this version of Keras did not have")
            return _SAVED_ACTIVATIONS[value]
        if option.endswith("_regularizer"):
            require(isinstance(value, dict) and class_name(value) in _PENALTIES, refusal)
            for key in unknown_keys(value["config"], _PENALTIES[class_name(value)]):
                raise InputError(f"{refusal} with {key}")
            factors = {norm: float(factor or 0) for norm, factor in value["config"].items()}
            return keras.regularizers.L1L2(**factors) if any(factors.values()) else None
        # Only numbers and names reach a constructor: Keras would deserialize a dict.
        items = value if isinstance(value, list) else [value]
        require(all(isinstance(item, int | float | str | None) for item in items), refusal)
        return value
