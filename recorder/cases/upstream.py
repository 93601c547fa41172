"""nntrainer's own suite: its 54 models of today, and its recurrent ones at their first sizes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from recorder.cases.base import Keywords, case, layers
from recorder.framework import keras

_LAYER_MAKERS: dict[str, Callable[..., Any]] = {
    "rnn": layers.SimpleRNN,
    "lstm": layers.LSTM,
    "gru": lambda units, **options: layers.GRU(units, reset_after=False, **options),
    "gru_reset_after": layers.GRU,
}


def _recurrent(
    kind: str, shape: tuple[int, ...], units: int, depth: int, iteration: int = 10
) -> Keywords:
    """One layer returns its sequence if there is one; of two, the second returns its last step."""
    name = kind.partition("_")[0]
    stack = [
        _LAYER_MAKERS[kind](units, return_sequences=shape[1] > 1, name=name + "1" * (depth - 1))
    ]
    stack += [_LAYER_MAKERS[kind](units, name=f"{name}2")] * (depth - 1)
    model = [keras.Input(batch_shape=shape, name="input"), *stack, layers.Dense(1, name="head")]
    return {"model": model, "iteration": iteration}


def _recurrent_cases(kind: str) -> None:
    features, units = (4, 3) if "gru" in kind else (1, 2)
    case(f"{kind}_basic", _recurrent, kind, (1, 1, 1), 1, 1)
    case(
        f"upstream/{kind}_basic",
        _recurrent,
        kind,
        (1, 1, features),
        1 if kind == "lstm" else units,
        1,
    )
    for depth, stem in ((1, f"{kind}_return_sequence"), (2, f"multi_{kind}_return_sequence")):
        for batch, name in ((1, stem), (2, f"{stem}_with_batch")):
            case(name, _recurrent, kind, (batch, 2, 1), 2, depth)
            name += "s" * (name == "rnn_return_sequence")  # upstream's spelling
            case(f"upstream/{name}", _recurrent, kind, (batch, 2, features), units, depth)
        if kind != "gru_reset_after":
            case(f"upstream/{stem}_with_batch_n", _recurrent, kind, (2, 2, 1), 2, depth, 2)


for _kind in _LAYER_MAKERS:
    _recurrent_cases(_kind)


def _activation(function: str, name: str = "act") -> Any:
    return layers.Activation(function, name=name)


def _dense(hidden: int, middle: str, loss: str, rate: float, norm: bool = False) -> Keywords:
    width, final = (2, "sigmoid") if middle == "relu" else (10, "softmax")
    model = [
        keras.Input(batch_shape=(3, 3), name="input"),
        layers.Dense(hidden, name="hidden"),
        *[layers.BatchNormalization(name="norm")] * norm,
        _activation(middle),
        layers.Dense(width, name="head"),
        _activation(final, "probs"),
    ]
    return {
        "model": model,
        "loss_fn_str": loss,
        "optimizer": keras.optimizers.SGD(rate),
        "iteration": 10,
    }


case("upstream/fc_sigmoid_mse", _dense, 5, "sigmoid", "mse", 1.0)
case("upstream/fc_sigmoid_cross", _dense, 5, "sigmoid", "cross_softmax", 1.0)
case("upstream/fc_relu_mse", _dense, 10, "relu", "mse", 0.1)
case("upstream/fc_bn_sigmoid_mse", _dense, 10, "sigmoid", "mse", 1.0, norm=True)
# Half of all seeds give this model, at this rate, a run too unstable for the lockstep.
case(
    "upstream/fc_bn_sigmoid_cross",
    lambda: _dense(10, "sigmoid", "cross_softmax", 1.0, norm=True) | {"seed": 3},
)


def _image(height: int, width: int, batch: int = 3) -> Any:
    return keras.Input(batch_shape=(batch, height, width, 2), name="input")


def _classifier(prefix: str = "") -> list[Any]:
    flat, dense = layers.Flatten(name=f"{prefix}flat"), layers.Dense(10, name=f"{prefix}head")
    return [flat, dense, _activation("softmax", f"{prefix}probs")]


def _images(size: tuple[int, ...], *stack: Any) -> Keywords:
    model = [_image(*size), *stack, *_classifier()]
    return {"model": model, "loss_fn_str": "cross_softmax", "iteration": 10}


def _conv(size: tuple[int, int], filters: int, kernel: Any, **options: Any) -> Keywords:
    return _images(
        size, layers.Conv2D(filters, kernel, name="conv", **options), _activation("sigmoid")
    )


case("upstream/conv_1x1", _conv, (4, 5), 4, 1)
case("upstream/conv_input_matches_kernel", _conv, (4, 5), 4, (4, 5))
case("upstream/conv_basic", _conv, (5, 3), 4, 3)
case("upstream/conv_same_padding", _conv, (5, 3), 4, 3, padding="same")
case("upstream/conv_multi_stride", _conv, (5, 3), 4, 3, strides=2)
case("upstream/conv_same_padding_multi_stride", _conv, (5, 3), 4, 3, strides=2, padding="same")
case("upstream/conv_uneven_strides", _conv, (5, 3), 4, 3, strides=3)
case("upstream/conv_uneven_strides2", _conv, (4, 4), 2, 2, strides=(1, 2))
case("upstream/conv_uneven_strides3", _conv, (4, 4), 2, 2, strides=(2, 1))


def _conv_bn() -> Keywords:
    conv, norm = layers.Conv2D(2, 2, name="conv"), layers.BatchNormalization(name="norm")
    return _images((3, 5), conv, norm, _activation("relu"))


def _mnist(batch: int) -> Keywords:
    conv, pool = layers.Conv2D(2, (3, 4), name="conv"), layers.AveragePooling2D(2, name="pool")
    return _images((4, 5, batch), conv, _activation("sigmoid"), pool)


case("upstream/conv_bn", _conv_bn)
case("upstream/mnist_conv_cross", _mnist, 3)
case("upstream/mnist_conv_cross_one_input", _mnist, 1)


def _pool(size: tuple[int, int], kind: Any, *window: Any) -> Keywords:
    # Few distinct values, so that maxima tie.
    x = np.floor(np.random.default_rng(0).uniform(-3, 4, (3, *size, 2))) / 4
    return _images(size, kind(*window, name="pool"), _activation("sigmoid")) | {"x": x}


for _name, _class in (("max", layers.MaxPooling2D), ("avg", layers.AveragePooling2D)):
    case(f"upstream/pooling_{_name}_valid_padding", _pool, (5, 3), _class, 3, 1, "valid")
    case(f"upstream/pooling_{_name}_same_padding", _pool, (5, 3), _class, 3, 1, "same")
    case(f"upstream/pooling_{_name}_same_padding_multi_stride", _pool, (3, 5), _class, 3, 2, "same")
case("upstream/pooling_global_max", _pool, (5, 3), layers.GlobalMaxPooling2D)
case("upstream/pooling_global_avg", _pool, (5, 3), layers.GlobalAveragePooling2D)


def _through(x: Any, stack: list[Any]) -> Any:
    for layer in stack:
        x = layer(x)
    return x


def _branches(joined: bool) -> Keywords:
    x = _image(3, 5)
    first = layers.Conv2D(4, 3, 2, "same", name="deep1")
    deep = _through(
        x, [first, _activation("relu", "deep_act"), layers.Conv2D(4, 3, 1, "same", name="deep2")]
    )
    skip = layers.Conv2D(4, 1, 2, name="skip")(x)
    if joined:
        outputs = [_through(layers.Add(name="sum")([deep, skip]), _classifier())]
    else:
        outputs = [_through(deep, _classifier("deep_")), _through(skip, _classifier("skip_"))]
    return {"inputs": x, "outputs": outputs, "label_shape": (3, 10), "iteration": 10}


def _multiout() -> Keywords:
    x = keras.Input(batch_shape=(3, 10), name="input")
    trunk = layers.Dense(2, name="trunk")(x)
    both = [layers.Dense(2, name=name)(trunk) for name in ("left", "right")]
    y = _through(
        both,
        [layers.Add(name="sum"), layers.Dense(3, name="head"), _activation("softmax", "probs")],
    )
    return {"inputs": x, "outputs": y, "iteration": 10}


case("upstream/addition_resnet_like", _branches, joined=True)
case("upstream/multiple_output_model", _branches, joined=False)
case("upstream/multiout_model", _multiout)
