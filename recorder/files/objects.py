"""Make Keras layers and optimizers from saved options, through their constructors alone."""

import inspect
from typing import Any

from nntr.errors import InputError, require
from recorder import oracles
from recorder.files.saved import Version
from recorder.files.versions import Options, modernize
from recorder.framework import keras
from recorder.translate.context import TRANSLATIONS, keras_errors
from recorder.translate.model import problems
from recorder.translate.options import ACTIVATION_OPTIONS, ACTIVATIONS, NESTED

_LAYERS = {kind.__name__: kind for kind in TRANSLATIONS if kind.__module__.startswith("keras.")}
_ACTIVATIONS = {name: function for function, (name, slope) in ACTIVATIONS.items() if slope != 0.01}
_ACTIVATIONS |= {"linear": keras.activations.linear, "silu": keras.activations.silu}
_OPTIMIZERS = {name.lower(): name for name in ("SGD", "Adam", "AdamW", "RMSprop")}
_SCHEDULES = ("ExponentialDecay", "InverseTimeDecay")


def class_name(entry: dict[str, Any]) -> str:
    """Qualified unless the class is Keras's own, so that no custom class passes for a stock one."""
    module = entry.get("module") or "keras"
    stock = module.partition(".")[0] in ("keras", "tf_keras") and ".ops" not in module
    return str(entry["class_name"]) if stock else f"{module}.{entry['class_name']}"


def plain(value: Any) -> Any:
    """JSON's spelling of a tuple or a shape, undone."""
    if isinstance(value, dict) and value.get("class_name") in ("__tuple__", "TensorShape"):
        return plain(value["items"] if "items" in value else value["config"]["value"])
    return [plain(item) for item in value] if isinstance(value, list) else value


class Factory:
    """Collects what it must refuse in `refused`, so that the user hears all of it at once."""

    def __init__(self, version: Version) -> None:
        self.version = version
        self.refused: list[str] = []
        self.notes: list[str] = []
        self.constraints: set[str] = set()

    def options(self, entry: dict[str, Any]) -> Options:
        saved = {key: plain(value) for key, value in entry["config"].items()}
        return modernize(class_name(entry), saved, self.version, self.notes)

    def layer(self, entry: dict[str, Any]) -> Any:
        """None if it is refused."""
        name = entry["config"].get("name") or entry.get("name")
        try:
            layer = self._construct(entry)
        except InputError as error:
            self.refused.append(f"{name}: {error}")
            return None
        self.refused += [f"{name}: {problem}" for problem in problems(layer)]
        return layer

    def _construct(self, entry: dict[str, Any]) -> Any:
        name = class_name(entry)
        require(name in _LAYERS, name)
        kind: Any = _LAYERS[name]
        keywords: Options = {}
        unknown = []
        accepted = {*inspect.signature(kind.__init__).parameters, "name", "trainable"}
        for option, value in self.options(entry).items():
            if option.endswith("_constraint"):
                self.constraints |= {_label(value)} if value else set()
            elif option in ("batch_shape", "seed", "noise_shape") or option.endswith(
                "_initializer"
            ):
                keywords |= (
                    {option: "zeros"} if "initializer" in option and option in accepted else {}
                )
            elif option == "dtype":
                policy = value["config"]["name"] if isinstance(value, dict) else value or "float32"
                unknown += [f"dtype={policy}"] * ("float" in policy and policy != "float32")
            # LSTM, GRU and SimpleRNN take zero_output_for_mask through **kwargs.
            elif option in accepted or (value and option == "zero_output_for_mask"):
                try:
                    keywords[option] = self._argument(option, value)
                except InputError as error:
                    unknown.append(str(error))
            elif value and option not in _IDLE:
                unknown.append(f"{option}={_label(value)}")
        require(not unknown, ", ".join(unknown))
        keywords["name"] = str(keywords.get("name", name)).replace("/", "_")
        with keras_errors():
            trainable = keywords.pop("trainable", True)
            layer = kind(**keywords)
        if not trainable:
            layer.trainable = False
        return layer

    def _argument(self, option: str, value: Any) -> Any:
        refusal = f"{option}={_label(value)}"
        if value is None:
            return None
        rectifier = isinstance(value, dict) and value.get("class_name") in ("LeakyReLU", "ReLU")
        if option in NESTED or (option in ACTIVATION_OPTIONS and rectifier):
            return self._construct(value)
        if option in ACTIVATION_OPTIONS:
            require(isinstance(value, str) and value in _ACTIVATIONS, refusal)
            return _ACTIVATIONS[value]
        if option.endswith("_regularizer"):
            require(class_name(value) in ("L1", "L2", "L1L2"), refusal)
            factors = {norm: float(value["config"].get(norm) or 0) for norm in ("l1", "l2")}
            return keras.regularizers.L1L2(**factors) if any(factors.values()) else None
        # Only numbers and names reach a constructor: Keras would deserialize a dict.
        items = value if isinstance(value, list) else [value]
        require(all(isinstance(item, int | float | str | None) for item in items), refusal)
        return value

    def optimizer(self, entry: Any) -> Any:
        if isinstance(entry, str):
            entry = {"class_name": entry, "config": {}}
        # Keras 2.11 to 2.15 saved their own optimizers as Custom>NAME.
        name = class_name(entry).removeprefix("Custom>")
        require(name.lower() in _OPTIMIZERS, f"the optimizer {name} is not implemented")
        name = _OPTIMIZERS[name.lower()]
        options = self.options({"class_name": name, "config": entry["config"]})
        options = {
            key: value for key, value in options.items() if value is not None and key != "name"
        }
        outside = options.pop("epsilon_outside", False)
        if isinstance(rate := options.get("learning_rate"), dict):
            require(
                class_name(rate) in _SCHEDULES,
                f"the schedule {class_name(rate)} is not implemented",
            )
            schedule = getattr(keras.optimizers.schedules, class_name(rate))
            options["learning_rate"] = schedule(**rate["config"] | {"name": class_name(rate)})
        with keras_errors():
            return (oracles.EpsilonOutsideRMSprop if outside else getattr(keras.optimizers, name))(
                **options
            )


# Saved by some versions even when the feature that they belong to is off.
_IDLE = ("renorm_momentum", "use_cudnn", "implementation")


def _label(value: Any) -> str:
    if isinstance(value, dict):
        named = (
            value.get("config")
            if value.get("class_name") == "function"
            else value.get("class_name")
        )
        return str(named)[:60]
    return str(value)[:60]
