"""Convolution, pooling, padding and cropping. Keras's channels-last becomes channels-first."""

from typing import Any

from nntr.errors import require
from nntr.spec import spatial
from nntr.spec.base import LayerSpec
from nntr.trace.base import Array
from recorder.framework import KerasLayer, Tensor, keras
from recorder.translate import masks
from recorder.translate.basic import activate, calling
from recorder.translate.context import Context, translates
from recorder.translate.options import layer_keys
from recorder.translate.plan import SEQUENCE, AxisMap, KerasWeight, Value

_AXES: dict[tuple[int, str], AxisMap] = {
    (3, "channels_last"): (2, None, 1),
    (3, "channels_first"): (1, None, 2),
    (4, "channels_last"): (3, 1, 2),
    (4, "channels_first"): (1, 2, 3),
}
_WINDOW = "strides padding data_format"
_CONVOLUTION = f"kernel_size dilation_rate use_bias {_WINDOW}"


def _data_format(layer: KerasLayer) -> str:
    return getattr(layer, "data_format", "channels_last")  # Cropping1D has no such option


def _channels_first(c: Context, layer: KerasLayer, x: Value) -> Value:
    rank = 3 if type(layer).__name__.endswith("1D") else 4
    require(len(x.shape) == rank, f"needs an input of rank {rank}, not {x.shape}")
    return c.plan.arranged(x, _AXES[rank, _data_format(layer)])


def _convolution_spec(layer: KerasLayer, **keys: Any) -> spatial.ConvolutionSpec:
    """With the layer's window."""
    sizes = {
        "kernel_size": layer.kernel_size,
        "stride": layer.strides,
        "dilation": layer.dilation_rate,
    }
    window: dict[str, Any] = {"padding": layer.padding}
    if layer.rank == 2:
        return spatial.Conv2DSpec(**window | sizes | keys)
    if layer.padding == "causal" and layer.strides != (1,):  # nntrainer's `causal` pads less
        window["padding"] = f"{(layer.kernel_size[0] - 1) * layer.dilation_rate[0]},0"
    return spatial.Conv1DSpec(**window | {key: size for key, (size,) in sizes.items()} | keys)


def _filter(kernel: Array) -> Array:
    """(*window, channels of a group, filters) -> (filters, channels of a group, *window)"""
    return kernel.transpose(-1, -2, *range(kernel.ndim - 2))


def _depthwise_filter(kernel: Array) -> Array:
    """From (*window, channels, multiplier). Each channel is a group."""
    return _filter(kernel.reshape(*kernel.shape[:-2], 1, -1))


def _depthwise_spec(layer: KerasLayer, x: Value, **keys: Any) -> spatial.ConvolutionSpec:
    same_strides = len(set(layer.strides)) == 1
    require(same_strides, f"strides={layer.strides} is not implemented: TensorFlow needs one size")
    channels = x.stored_shape[1]
    return _convolution_spec(
        layer, filters=channels * layer.depth_multiplier, groups=channels, **keys
    )


@translates("Conv1D", "Conv2D", options=f"filters groups {_CONVOLUTION}")
@translates("DepthwiseConv1D", "DepthwiseConv2D", options=f"depth_multiplier {_CONVOLUTION}")
def convolution(c: Context, layer: KerasLayer, inputs: list[Value]) -> list[Value]:
    x = _channels_first(c, layer, inputs[0])
    replica = c.replica(layer, x.shape, activation=None)
    keys = layer_keys(layer) | {"disable_bias": not layer.use_bias}
    if hasattr(layer, "depth_multiplier"):
        spec = _depthwise_spec(layer, x, **keys)
        kernel = KerasWeight(replica.kernel, _depthwise_filter)
    else:
        spec = _convolution_spec(layer, filters=layer.filters, groups=layer.groups, **keys)
        kernel = KerasWeight(replica.kernel, _filter)
    weights = [kernel, *map(KerasWeight, replica.weights[1:])]
    [y] = c.plan.add(
        spec, calling(replica), [x], [(c.output_shape(replica, x.shape), x.axes)], weights
    )
    return [activate(c, f"{layer.name}_activation", layer.activation, y)]


@translates(
    "SeparableConv1D", "SeparableConv2D", options=f"filters depth_multiplier {_CONVOLUTION}"
)
def separable_convolution(c: Context, layer: KerasLayer, inputs: list[Value]) -> list[Value]:
    """Two sections, so that the trace holds the tensor between its two convolutions."""
    x = _channels_first(c, layer, inputs[0])
    replica = c.replica(layer, x.shape, activation=None)
    shape, channel_axis = c.output_shape(replica, x.shape), x.axes[0]

    def with_channels(channels: int, others: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(channels if axis == channel_axis else n for axis, n in enumerate(others))

    def depthwise(xs: list[Tensor], mask: Tensor) -> Tensor:
        window = layer.strides, layer.padding, layer.data_format, layer.dilation_rate
        return keras.ops.depthwise_conv(xs[0], replica.depthwise_kernel, *window)

    def pointwise(xs: list[Tensor], mask: Tensor) -> Tensor:
        y = keras.ops.conv(xs[0], replica.pointwise_kernel, data_format=layer.data_format)
        per_channel = with_channels(layer.filters, (1,) * len(shape))
        return y + keras.ops.reshape(replica.bias, per_channel) if layer.use_bias else y

    keys: dict[str, Any] = layer_keys(layer, "depthwise") | {"name": f"{layer.name}_depthwise"}
    spec = _depthwise_spec(layer, x, disable_bias=True, **keys)
    weights = [KerasWeight(replica.depthwise_kernel, _depthwise_filter)]
    output = (with_channels(spec.filters, shape), x.axes)
    [between] = c.plan.add(spec, depthwise, [x], [output], weights)

    keys = layer_keys(layer, "pointwise", "bias") | {"disable_bias": not layer.use_bias}
    if layer.rank == 2:
        spec = spatial.Conv2DSpec(filters=layer.filters, kernel_size=(1, 1), **keys)
    else:
        spec = spatial.Conv1DSpec(filters=layer.filters, kernel_size=1, **keys)
    kernel = KerasWeight(replica.pointwise_kernel, _filter)
    weights = [kernel, *map(KerasWeight, replica.weights[2:])]
    [y] = c.plan.add(spec, pointwise, [between], [(shape, x.axes)], weights)
    return [activate(c, f"{layer.name}_activation", layer.activation, y)]


@translates("ZeroPadding1D", "ZeroPadding2D", options="padding data_format")
@translates("Cropping1D", "Cropping2D", options="cropping data_format")
def border(c: Context, layer: KerasLayer, inputs: list[Value]) -> list[Value]:
    [x], crops = inputs, hasattr(layer, "cropping")
    sides = tuple(keras.tree.flatten(layer.cropping if crops else layer.padding))
    if len(sides) == 2 and x.axes == SEQUENCE and _data_format(layer) == "channels_last":
        sides = (*sides, 0, 0)  # time is the height: nothing needs moving
    else:
        x, sides = _channels_first(c, layer, x), (0, 0, *sides)[-4:]
    replica = c.replica(layer, x.shape)
    spec: LayerSpec = spatial.ZeroPaddingSpec(name=layer.name, padding=sides)
    if crops:
        spec = spatial.CroppingSpec(name=layer.name, cropping=sides)
    return c.plan.add(spec, calling(replica), [x], [(c.output_shape(replica, x.shape), x.axes)])


@translates(
    *("MaxPooling1D", "MaxPooling2D", "AveragePooling1D", "AveragePooling2D"),
    options=f"pool_size {_WINDOW}",
)
def pooling(c: Context, layer: KerasLayer, inputs: list[Value]) -> list[Value]:
    [x], size, stride = inputs, layer.pool_size, layer.strides
    if len(size) == 1 and x.axes == SEQUENCE and layer.data_format == "channels_last":
        size, stride = (*size, 1), (*stride, 1)  # time is the height: nothing needs moving
    else:
        x, size, stride = _channels_first(c, layer, x), (1, *size)[-2:], (1, *stride)[-2:]
    replica = c.replica(layer, x.shape)
    spec = spatial.Pooling2DSpec(
        name=layer.name,
        pooling=layer.pool_mode,
        pool_size=size,
        stride=stride,
        padding=layer.padding,
    )
    return c.plan.add(spec, calling(replica), [x], [(c.output_shape(replica, x.shape), x.axes)])


@translates(
    *(
        "GlobalMaxPooling1D",
        "GlobalMaxPooling2D",
        "GlobalAveragePooling1D",
        "GlobalAveragePooling2D",
    ),
    options="data_format keepdims",
)
def global_pooling(c: Context, layer: KerasLayer, inputs: list[Value]) -> list[Value]:
    x = _channels_first(c, layer, inputs[0])
    replica, kind = c.replica(layer, x.shape), type(layer).__name__
    masked = masks.obeyed(c, x) if kind == "GlobalAveragePooling1D" else ()
    spec = spatial.Pooling2DSpec(
        name=layer.name,
        pooling="global_max" if "Max" in kind else "global_average",
        mask_from=masked,
    )
    output = (c.output_shape(replica, x.shape), x.axes if layer.keepdims else (1, None, None))
    run = (lambda xs, mask: replica(xs[0], mask=mask)) if masked else calling(replica)
    return c.plan.add(spec, run, [x], [output])
