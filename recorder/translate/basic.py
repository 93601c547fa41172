"""Dense, elementwise, reshaping and normalizing layers."""

from math import prod
from typing import Any

import numpy as np

from nntr.errors import require
from nntr.spec import basic
from nntr.spec.base import LayerSpec
from recorder import oracles
from recorder.framework import KerasLayer, keras
from recorder.translate import masks
from recorder.translate.context import Context, translates
from recorder.translate.options import activation_keys, layer_keys
from recorder.translate.plan import SEQUENCE, KerasWeight, Run, Value, natural

_RANDOM_LAYERS = (
    "Dropout", "SpatialDropout1D", "SpatialDropout2D", "AlphaDropout", "GaussianDropout",
    "GaussianNoise",
)  # fmt: skip


def calling(replica: KerasLayer, **keywords: Any) -> Run:
    return lambda inputs, mask: replica(inputs[0], **keywords)


def elementwise(
    c: Context, spec: LayerSpec, run: Run, x: Value, weights: list[KerasWeight] | None = None
) -> Value:
    [y] = c.plan.add(spec, run, [x], [(x.shape, x.axes)], weights)
    return y._replace(mask=x.mask)


def activate(c: Context, name: str, function: Any, x: Value) -> Value:
    """An activation node of its own, so that the trace holds the value before it too."""
    keys = activation_keys(activation=function)
    if keys["activation"] == "none":
        return x
    x = c.plan.arranged(x) if keys["activation"] == "softmax" else x
    y = elementwise(c, basic.ActivationSpec(name=name, **keys), calling(function), x)
    return y._replace(logits=x) if keys["activation"] in ("sigmoid", "softmax") else y


@translates("Dense", options="units use_bias")
def dense(c: Context, layer: KerasLayer, inputs: list[Value]) -> list[Value]:
    x = c.plan.arranged(inputs[0])
    replica = c.replica(layer, x.shape, activation=None)
    rows = slice(None) if x.columns is None else x.columns
    weights = [
        KerasWeight(replica.kernel, lambda kernel: kernel[rows]),
        *map(KerasWeight, replica.weights[1:]),
    ]
    keys = layer_keys(layer)
    spec = basic.FullyConnectedSpec(unit=layer.units, disable_bias=not layer.use_bias, **keys)
    [y] = c.plan.add(spec, calling(replica), [x], [((*x.shape[:-1], layer.units), x.axes)], weights)
    return [activate(c, f"{layer.name}_activation", layer.activation, y._replace(mask=x.mask))]


@translates("Activation")
def activation(c: Context, layer: KerasLayer, inputs: list[Value]) -> list[Value]:
    return [activate(c, layer.name, layer.activation, inputs[0])]


@translates("Softmax", options="axis")
def softmax(c: Context, layer: KerasLayer, inputs: list[Value]) -> list[Value]:
    last = layer.axis in (-1, len(inputs[0].shape) - 1, [-1], (-1,))
    require(last, f"axis={layer.axis} is not implemented")
    require(not masks.obeyed(c, inputs[0]), "a masked input is not implemented")
    return [activate(c, layer.name, keras.activations.softmax, inputs[0])]


@translates("ReLU", "LeakyReLU", "ELU", options="negative_slope max_value")
def rectifier(c: Context, layer: KerasLayer, inputs: list[Value]) -> list[Value]:
    capped = getattr(layer, "max_value", None) is not None
    require(not (capped and layer.negative_slope), "max_value with a slope is not implemented")
    is_elu = type(layer) is keras.layers.ELU
    function = keras.activations.elu if is_elu else c.replica(layer, inputs[0].shape)
    return [activate(c, layer.name, function, inputs[0])]


@translates("Identity", *_RANDOM_LAYERS, options="rate stddev data_format")
def switched_off(c: Context, layer: KerasLayer, inputs: list[Value]) -> list[Value]:
    is_on = c.training or c.call.keywords.get("training")
    if is_on and (getattr(layer, "rate", 0) or getattr(layer, "stddev", 0)):
        c.plan.note(f"{layer.name} ({type(layer).__name__}) is off, so that the run repeats.")
    elif not c.dialect.dropout_hides_logits:
        return inputs
    return [inputs[0]._replace(logits=None)]


@translates("TimeDistributed", options="layer")
def time_distributed(c: Context, layer: KerasLayer, inputs: list[Value]) -> list[Value]:
    """These layers treat every step alike already."""
    inner = {"Dense": dense, "Activation": activation, "Dropout": switched_off}
    kind = type(layer.layer).__name__
    require(kind in inner, f"TimeDistributed({kind}) is not implemented")
    mask = masks.after_loop(c, layer, inputs[0])
    return [y._replace(logits=None, mask=mask) for y in inner[kind](c, layer.layer, inputs)]


@translates("Embedding", options="input_dim output_dim mask_zero")
def embedding(c: Context, layer: KerasLayer, inputs: list[Value]) -> list[Value]:
    require(
        len(inputs[0].shape) == 2, "indices of another shape than (batch, time) are not implemented"
    )
    require(layer.input_dim <= 1 << 24, "float32 cannot hold that many indices")
    x = c.plan.arranged(inputs[0])
    replica, keys = c.replica(layer, x.shape), layer_keys(layer)
    spec = basic.EmbeddingSpec(
        in_dim=layer.input_dim, out_dim=layer.output_dim, mask_zero=layer.mask_zero, **keys
    )
    output = ((*x.shape, layer.output_dim), SEQUENCE)
    [y] = c.plan.add(
        spec,
        calling(replica),
        [x],
        [output],
        list(map(KerasWeight, replica.weights)),
        replica.compute_mask,
    )
    return [masks.made_by(c, y, 0) if layer.mask_zero else y]


@translates("Masking", options="mask_value")
def masking(c: Context, layer: KerasLayer, inputs: list[Value]) -> list[Value]:
    require(len(inputs[0].shape) == 3, "an input that is no sequence is not implemented")
    x, replica = c.plan.arranged(inputs[0]), c.replica(layer, inputs[0].shape)
    spec = basic.MaskingSpec(name=layer.name, mask_value=float(layer.mask_value))
    [y] = c.plan.add(spec, calling(replica), [x], [(x.shape, x.axes)], None, replica.compute_mask)
    return [masks.made_by(c, y, layer.mask_value)]


@translates("Flatten", options="data_format")
def flatten(c: Context, layer: KerasLayer, inputs: list[Value]) -> list[Value]:
    [x] = inputs
    require(layer.data_format == "channels_last", "data_format=channels_first is not implemented")
    columns = None
    if x.order != sorted(x.order):
        if _feeds_only_dense(c):  # their rows are reordered instead
            columns = x.stored(np.arange(prod(x.shape)).reshape(x.shape))[0].ravel()
        else:
            x = c.plan.arranged(x)
    output = ((x.shape[0], prod(x.shape[1:])), natural(2))
    [y] = c.plan.add(
        basic.FlattenSpec(name=layer.name), calling(c.replica(layer, x.shape)), [x], [output]
    )
    c.plan.steps[y.step].outputs[0] = y = y._replace(columns=columns)
    return [y]


def _feeds_only_dense(c: Context) -> bool:
    [tensor] = c.call.outputs
    layers = [call.layer for call in c.flat.calls]
    return tensor not in c.flat.outputs and all(
        type(consumer) is keras.layers.Dense and layers.count(consumer) == 1
        for consumer in c.flat.consumers(tensor)
    )


@translates("Reshape", "Permute", "RepeatVector", options="target_shape dims n")
def reshaping(c: Context, layer: KerasLayer, inputs: list[Value]) -> list[Value]:
    x = c.plan.arranged(inputs[0])
    replica = c.replica(layer, x.shape)
    shape = c.output_shape(replica, x.shape)
    spec: LayerSpec = basic.ReshapeSpec(name=layer.name, target_shape=(1, 1, *shape[1:])[-3:])
    if type(layer) is keras.layers.RepeatVector:
        spec = basic.RepeatVectorSpec(name=layer.name, steps=layer.n)
    elif type(layer) is keras.layers.Permute:
        idle = 3 - len(layer.dims)
        direction = (*range(1, idle + 1), *(axis + idle for axis in layer.dims))
        spec = basic.PermuteSpec(name=layer.name, direction=direction)
    return c.plan.add(spec, calling(replica), [x], [(shape, natural(len(shape)))])


@translates(
    *("BatchNormalization", oracles.Keras2BatchNormalization),
    options="axis momentum epsilon scale center synchronized fused_axes sample_variance",
)
def batch_normalization(c: Context, layer: KerasLayer, inputs: list[Value]) -> list[Value]:
    [x] = inputs
    require(layer.axis % len(x.shape), "axis=0 is not implemented")
    statistics = _statistics(c, layer)
    on_batch = statistics != "moving"
    require(not (on_batch and masks.obeyed(c, x)), "a masked input is not implemented")
    # A momentum of 1 leaves the moving statistics as they are.
    momentum = 1.0 if statistics == "batch" else layer.momentum
    replica = c.replica(layer, x.shape, trainable=on_batch, momentum=momentum)
    corrections = ()
    if statistics == "updated" and isinstance(layer, oracles.Keras2BatchNormalization):
        corrections = replica.corrections(len(x.shape))
    if corrections:
        c.plan.note(f"{layer.name}: the moving variance is corrected for bias, as in Keras 2.")
    spec = basic.BatchNormalizationSpec(
        epsilon=layer.epsilon,
        momentum=momentum,
        axis=x.axes.index(layer.axis % len(x.shape)) + 1,
        statistics="batch" if on_batch else "moving",
        variance_corrections=corrections,
        scale=bool(layer.scale),
        center=bool(layer.center),
        **layer_keys(layer),
    )
    moving = replica.moving_mean, replica.moving_variance
    weights = [KerasWeight(w) for w in (*moving, *_scale_and_shift(replica))]
    y = elementwise(c, spec, calling(replica, training=True), x, weights)
    return [y._replace(mask=masks.handed_on(c, x))]


def _scale_and_shift(replica: KerasLayer) -> list[Any]:
    return [weight for weight in (replica.gamma, replica.beta) if weight is not None]


def _statistics(c: Context, layer: KerasLayer) -> str:
    """What this call normalizes by, in the words of `Dialect.frozen_statistics`."""
    if not c.training:
        require(not c.call.keywords.get("training"), "training=True is not implemented")
        return "moving"
    if c.call.keywords.get("training") is False:
        require(not layer.trainable, "training=False is not implemented")
        return "moving"
    if layer.trainable:
        return "updated"
    statistics = c.dialect.frozen_statistics
    require(
        statistics != "unknown",
        "it is frozen, which means one thing in TensorFlow 1 and another in 2, and the file does "
        "not say which saved it; load and save it with TensorFlow 2.2 or later",
    )
    if statistics != "moving":
        c.plan.note(f"{layer.name} is frozen but uses the batch's statistics, as before Keras 2.4.")
    return statistics


@translates("LayerNormalization", options="axis epsilon scale center")
def layer_normalization(c: Context, layer: KerasLayer, inputs: list[Value]) -> list[Value]:
    [x] = inputs
    listed = [axis % len(x.shape) for axis in keras.tree.flatten(layer.axis)]
    require(0 not in listed, "axis=0 is not implemented")
    require(listed == sorted(listed), f"axis={layer.axis} is not implemented: list them in order")
    replica = c.replica(layer, x.shape)
    places = [x.axes.index(axis) + 1 for axis in listed]
    keys = layer_keys(layer)
    keys |= {"scale": bool(layer.scale), "center": bool(layer.center)}
    spec = basic.LayerNormalizationSpec(axis=tuple(sorted(places)), epsilon=layer.epsilon, **keys)
    weights = [
        KerasWeight(w, lambda a: a.transpose(np.argsort(places))) for w in _scale_and_shift(replica)
    ]
    return [elementwise(c, spec, calling(replica), x, weights)]
