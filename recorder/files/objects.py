"""Make Keras layers from saved options, through their constructors alone."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from nntr.errors import InputError, require
from recorder import oracles
from recorder.files.description import (
    WRAPPER_KEYS,
    Entry,
    class_name,
    dtype_name,
    label,
    plain,
    unknown_entry_keys,
    unknown_keys,
)
from recorder.files.nodes import SavedConstant, parsed
from recorder.files.saved import Version
from recorder.files.stock import (
    ACTIVATIONS,
    IDLE_AT_INFERENCE,
    INFERRED_CLASSES,
    TRAINED_CLASSES,
    inner_layers,
)
from recorder.files.versions import ACTIVATIONS_SINCE, SUCCESSORS, Config, modernize
from recorder.framework import keras
from recorder.translate.allow_list import OFF, OPTION_RULES
from recorder.translate.context import keras_errors
from recorder.translate.model import problems
from recorder.translate.options import (
    ACTIVATION_OPTIONS,
    INI_ACTIVATIONS,
    NESTED,
    PENALTY_FACTORS,
    nested,
)

_PENALTIES = {kind.__name__: factors for kind, factors in PENALTY_FACTORS.items()}
_OLD_NORMALIZATION = {"fused_axes", "sample_variance"}  # options that versions.py adds
# Inference reads none of these options, whatever their values are.
_FOR_TRAINING = ("_constraint", "_regularizer", "synchronized")
# With any of these on, the versions store other arrays or compute something else.
_NEVER_ON = ("renorm", "lora_rank", "rms_scaling", "sparse", "weights")


class Factory:
    """Collects what it must refuse in `refused`, so that the user hears all of it at once."""

    def __init__(self, version: Version, train: bool = True) -> None:
        self.version, self.train = version, train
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
        return modernize(class_name(entry), saved, self.version, self.notes, self.train)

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
        if self.train:
            self.refuse(layer.name, problems(layer))
        if key is not None:
            self._shared[key] = layer
        return layer

    def wrapper_problems(self, entry: Entry) -> Iterator[str]:
        """Of a TimeDistributed around a model, which is constructed once its input is known."""
        options = {k: v for k, v in entry["config"].items() if not k.endswith(_FOR_TRAINING)}
        yield from self.dtype_problems(options.get("dtype"))
        yield from unknown_keys(options, WRAPPER_KEYS)

    def _class(self, name: str) -> Any:
        if self.version.major == 2:
            name = SUCCESSORS.get(name, name)
        classes = TRAINED_CLASSES if self.train else INFERRED_CLASSES
        require(name in classes, name)
        return classes[name]

    def _construct(self, entry: Entry) -> Any:
        name = class_name(entry)
        if name in IDLE_AT_INFERENCE and not self.train:
            idle = {key: entry["config"].get(key) for key in ("name", "dtype")}
            return self._construct({"class_name": "Identity", "config": idle})
        kind = self._class(name)
        options = self.options(entry)
        unknown = self.dtype_problems(options.pop("dtype", None))
        if unknown:
            options.pop("quantization_config", None)  # which would only say it again
        accepted = {*inspect.signature(kind.__init__).parameters, "name"} - {"self", "kwargs"}
        if name == "BatchNormalization" and options.keys() & _OLD_NORMALIZATION:
            kind = oracles.Keras2BatchNormalization
            accepted |= _OLD_NORMALIZATION
        elif issubclass(kind, keras.layers.RNN):
            accepted |= {"zero_output_for_mask", "unroll"}  # subclasses take them in **kwargs
        keywords: Config = {}
        for option, value in options.items():
            rule = OPTION_RULES.get(option)
            if option.endswith(_FOR_TRAINING) and not self.train:
                continue
            if option in _NEVER_ON and value:
                unknown.append(f"{option}={label(value)}")
            elif option.endswith("_constraint"):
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
        inner = inner_layers(layer) if nested(layer) or hasattr(layer, "cells") else []
        if not inner or (self.version.major == 2 and not own_flag):
            return own_flag
        return any(each.trainable for each in inner)

    def _argument(self, option: str, value: Any) -> Any:
        refusal = f"{option}={label(value)}"
        if value is None:
            return None
        if isinstance(value, dict) and "class_name" in value:
            require(not any(unknown_entry_keys(value)), ", ".join(unknown_entry_keys(value)))
        rectifier = isinstance(value, dict) and value.get("class_name") in ("LeakyReLU", "ReLU")
        if option in NESTED or (option in ACTIVATION_OPTIONS and rectifier):
            return self._construct(value)
        if option == "cells":
            return [self._argument("cell", cell) for cell in value]
        if option in ACTIVATION_OPTIONS:
            require(isinstance(value, str) and value in ACTIVATIONS, refusal)
            require(ACTIVATIONS[value] in INI_ACTIVATIONS or not self.train, refusal)
            known = self.version.number >= ACTIVATIONS_SINCE.get(value, ())
            require(known, f"{refusal}, a function that this version of Keras did not have")
            return ACTIVATIONS[value]
        if option.endswith("_regularizer"):
            require(isinstance(value, dict) and class_name(value) in _PENALTIES, refusal)
            for key in unknown_keys(value["config"], _PENALTIES[class_name(value)]):
                raise InputError(f"{refusal} with {key}")
            factors = {norm: float(factor or 0) for norm, factor in value["config"].items()}
            return keras.regularizers.L1L2(**factors) if any(factors.values()) else None
        if isinstance(constant := parsed(value), SavedConstant):  # such as Rescaling's scale
            value = constant.value
        # Only numbers and names reach a constructor: Keras would deserialize a dict.
        require(_is_plain(value), refusal)
        return value


def _is_plain(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | None)
