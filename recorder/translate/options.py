"""Read a Keras layer's options, and make a replica of the layer."""

from collections.abc import Iterator
from typing import Any

from nntr.errors import require
from recorder import oracles
from recorder.framework import KerasLayer, keras
from recorder.translate.allow_list import OFF, OPTION_RULES

_stock = keras.activations
# Keras function -> (INI name, negative slope)
INI_ACTIVATIONS: dict[Any, tuple[str, float | None]] = {
    **{
        getattr(_stock, name): (name, None)
        for name in (
            *("sigmoid", "tanh", "relu", "softmax", "swish", "gelu"),
            *("softplus", "elu", "selu", "mish", "hard_sigmoid"),
            *("relu6", "hard_swish", "softsign"),
        )
    },
    _stock.linear: ("none", None),
    _stock.leaky_relu: ("leaky_relu", 0.2),
    oracles.leaky_relu: ("leaky_relu", 0.01),
    oracles.tanh_gelu: ("tanh_gelu", None),
    oracles.sigmoid_gelu: ("sigmoid_gelu", None),
    oracles.hard_sigmoid_keras2: ("hard_sigmoid_keras2", None),
}
ACTIVATION_OPTIONS = ("activation", "recurrent_activation")
DROPOUT_OPTIONS = ("dropout", "recurrent_dropout")
NESTED = ("layer", "backward_layer", "cell")
_PENALTY_ROLES = {"kernel": "kernel", "embeddings": "kernel", "gamma": "kernel"}
_PENALTY_ROLES |= {"recurrent": "recurrent", "bias": "bias", "beta": "bias"}
_PENALTY_ROLES |= {"depthwise": "kernel", "pointwise": "kernel", "alpha": "kernel"}
# The regularizers that we implement, and the factors of each.
PENALTY_FACTORS = {
    keras.regularizers.L1: ("l1",),
    keras.regularizers.L2: ("l2",),
    keras.regularizers.L1L2: ("l1", "l2"),
}


def _described(function: Any) -> tuple[str, float | None] | None:
    """An activation may also be a rectifier layer, as in Dense(activation=LeakyReLU(0.1))."""
    if type(function) not in (keras.layers.LeakyReLU, keras.layers.ReLU):
        return INI_ACTIVATIONS.get(function)
    slope, ceiling = float(function.negative_slope), _ceiling(function)
    if vars(function).get("threshold") or (slope and ceiling is not None):
        return None
    if slope:
        return "leaky_relu", slope
    return "relu6" if ceiling == 6 else "relu", None


def _ceiling(function: Any) -> float | None:
    ceiling = getattr(function, "max_value", None)
    return None if ceiling is None else float(ceiling)


def activation_keys(**functions: Any) -> dict[str, Any]:
    """INI keys for Keras activations, by the key that should name each."""
    described = {key: found for key in functions if (found := _described(functions[key]))}
    keys: dict[str, Any] = {key: name for key, (name, _) in described.items()}
    for key, function in functions.items():
        if (ceiling := _ceiling(function)) not in (None, 6):
            require(key == "activation", f"max_value={ceiling} is not implemented in a cell")
            keys["max_value"] = ceiling
    slopes = {slope for _, slope in described.values()} - {None}
    require(len(slopes) < 2, "two leaky relus with different slopes are not implemented")
    return keys | ({"negative_slope": slopes.pop()} if slopes else {})


def layer_keys(layer: KerasLayer, *weights: str) -> dict[str, Any]:
    """The name, `trainable`, and the regularizers of these weights or else of all."""
    keys: dict[str, Any] = {"name": layer.name, "trainable": layer.trainable}
    for option in weights or _PENALTY_ROLES:
        role = _PENALTY_ROLES[option]
        if (regularizer := getattr(layer, f"{option}_regularizer", None)) and layer.trainable:
            keys |= {
                f"{role}_{norm}": float(getattr(regularizer, norm, 0)) for norm in ("l1", "l2")
            }
    return keys


def refusals(layer: KerasLayer, translated: tuple[str, ...]) -> Iterator[str]:
    """The layer's options that we neither translate nor know to be without effect."""
    config = layer.get_config()
    if layer.activity_regularizer and not config.get("activity_regularizer"):
        yield f"activity_regularizer={type(layer.activity_regularizer).__name__}"
    for option, value in config.items():
        role = option.removesuffix("_regularizer")
        if option in ACTIVATION_OPTIONS:
            if not _described(function := getattr(layer, option)):
                yield f"{option}={getattr(function, '__name__', type(function).__name__)}"
        elif option == "dtype":
            if layer.dtype_policy.name != "float32":
                yield f"dtype={layer.dtype_policy.name}"
        elif role != option and role in _PENALTY_ROLES and value:
            if type(getattr(layer, option)) not in PENALTY_FACTORS:
                yield f"{option}={type(getattr(layer, option)).__name__}"
        elif option in translated or option.endswith("_initializer"):
            continue
        elif not OPTION_RULES.get(option, OFF).allows(value):
            yield f"{option}={value.get('class_name', value) if isinstance(value, dict) else value}"


def nested(layer: KerasLayer) -> dict[str, KerasLayer]:
    """The layers that `layer` was made from, by the constructor's argument."""
    if isinstance(layer, keras.layers.Bidirectional):
        return {"layer": layer.forward_layer, "backward_layer": layer.backward_layer}
    return {option: getattr(layer, option) for option in NESTED if option in layer.get_config()}


def trains(layer: KerasLayer) -> bool:
    """Keras 3 goes by the innermost layer: a wrapper made with trainable=False freezes nothing."""
    inner = nested(layer).values()
    return any(map(trains, inner)) if inner else layer.trainable


def replicate(layer: KerasLayer, **changes: Any) -> KerasLayer:
    """A new layer of the same class and options, unbuilt and without Keras's dropout."""
    config = layer.get_config() | {"name": "copy"}  # TensorFlow takes fewer names than Keras
    config |= {key: "zeros" for key in config if key.endswith("_initializer")}
    config |= {key: getattr(layer, key) for key in ACTIVATION_OPTIONS if key in config}
    config |= {key: getattr(layer, key) for key in config if key.endswith("_regularizer")}
    config |= {key: None for key in config if key.endswith("_constraint")}  # refused, or dropped
    config |= {key: 0.0 for key in DROPOUT_OPTIONS if key in config}
    config |= {key: replicate(part) for key, part in nested(layer).items()}
    return type(layer)(**config | changes)
