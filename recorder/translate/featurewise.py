"""Layers that change each value alone, with weights that may differ from feature to feature."""

from typing import Any

import numpy as np

from nntr.errors import require
from nntr.spec import featurewise
from nntr.spec.base import Shape
from nntr.trace.base import Array
from recorder.framework import KerasLayer, keras
from recorder.translate.basic import calling, elementwise
from recorder.translate.context import Context, keras_errors, translates
from recorder.translate.options import layer_keys, replicate
from recorder.translate.plan import KerasWeight, Value


def _varying_axes(x: Value, shape: Shape) -> tuple[int, ...]:
    """The stored axes along which a weight varies. `shape` has x's rank, and broadcasts over it."""
    require(shape[0] == 1, "weights that vary along the batch are not implemented")
    return tuple(n for n, axis in enumerate(x.axes, 1) if axis and shape[axis] > 1)


def _weight(x: Value, variable: Any, shape: Shape) -> KerasWeight:
    def stored(array: Array) -> Array:
        return np.atleast_1d(x._replace(shape=shape).stored(array.reshape(shape)).squeeze())

    return KerasWeight(variable, stored)


def _constant(x: Value, values: Any, shape: Shape) -> KerasWeight:
    spread = np.broadcast_to(values, shape).astype(np.float32)
    return _weight(x, keras.Variable(spread, trainable=False), shape)


@translates("PReLU", options="shared_axes")
def prelu(c: Context, layer: KerasLayer, inputs: list[Value]) -> list[Value]:
    [x] = inputs
    replica = c.replica(layer, x.shape)
    shape = (1, *replica.alpha.shape)
    spec = featurewise.PReLUSpec(axis=_varying_axes(x, shape), **layer_keys(layer))
    return [elementwise(c, spec, calling(replica), x, [_weight(x, replica.alpha, shape)])]


@translates("Rescaling", options="scale offset")
def rescaling(c: Context, layer: KerasLayer, inputs: list[Value]) -> list[Value]:
    [x] = inputs
    with keras_errors():
        scale, offset = (np.asarray(each, np.float32) for each in (layer.scale, layer.offset))
        shape = np.broadcast_shapes(scale.shape, offset.shape, (1,) * len(x.shape))
        enlarges = np.broadcast_shapes(shape, x.shape) != x.shape
    require(not enlarges, "a scale or an offset that enlarges the input is not implemented")
    require(
        not scale.ndim or keras.config.image_data_format() == "channels_last",
        "a scale per feature is not implemented while image_data_format is channels_first",
    )
    replica = replicate(layer, scale=scale, offset=offset)
    spec = featurewise.RescalingSpec(name=layer.name, axis=_varying_axes(x, shape))
    weights = [_constant(x, each, shape) for each in (scale, offset)]
    return [elementwise(c, spec, calling(replica), x, weights)]


@translates("Normalization", options="axis mean variance invert")
def normalization(c: Context, layer: KerasLayer, inputs: list[Value]) -> list[Value]:
    """Its statistics describe the data, so they are kept even where weights are drawn."""
    [x] = inputs
    with keras_errors():
        replica = replicate(layer)
        replica.build(x.shape)
        if layer.weights:  # it was adapted
            replica.set_weights(layer.get_weights())
            replica.finalize_state()
    mean, variance = np.asarray(replica.mean), np.asarray(replica.variance)
    spec = featurewise.FixedNormalizationSpec(
        name=layer.name,
        axis=_varying_axes(x, mean.shape),
        invert=bool(layer.invert),
        least_deviation=keras.config.epsilon(),
    )
    weights = [_constant(x, each, mean.shape) for each in (mean, variance)]
    return [elementwise(c, spec, calling(replica), x, weights)]
