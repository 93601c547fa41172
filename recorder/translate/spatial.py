"""Convolution and pooling. Keras's channels-last tensors and kernels become channels-first."""

from typing import Any

from nntr.errors import require
from nntr.spec import spatial
from recorder.framework import KerasLayer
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


def _channels_first(c: Context, layer: KerasLayer, x: Value) -> Value:
    rank = 3 if type(layer).__name__.endswith("1D") else 4
    require(len(x.shape) == rank, f"needs an input of rank {rank}, not {x.shape}")
    return c.plan.arranged(x, _AXES[rank, layer.data_format])


@translates("Conv1D", "Conv2D", options=f"filters kernel_size dilation_rate use_bias {_WINDOW}")
def convolution(c: Context, layer: KerasLayer, inputs: list[Value]) -> list[Value]:
    x = _channels_first(c, layer, inputs[0])
    replica = c.replica(layer, x.shape, activation=None)
    keys: dict[str, Any] = layer_keys(layer)
    keys |= {"filters": layer.filters, "padding": layer.padding, "disable_bias": not layer.use_bias}
    sizes = {
        "kernel_size": layer.kernel_size,
        "stride": layer.strides,
        "dilation": layer.dilation_rate,
    }
    spec: spatial.ConvolutionSpec
    if layer.rank == 2:
        spec = spatial.Conv2DSpec(**sizes, **keys)
    else:
        if layer.padding == "causal" and layer.strides != (1,):  # nntrainer's `causal` pads less
            keys["padding"] = f"{(layer.kernel_size[0] - 1) * layer.dilation_rate[0]},0"
        spec = spatial.Conv1DSpec(**{key: size for key, (size,) in sizes.items()}, **keys)
    kernel = KerasWeight(replica.kernel, lambda k: k.transpose(-1, -2, *range(layer.rank)))
    weights = [kernel, *map(KerasWeight, replica.weights[1:])]
    [y] = c.plan.add(
        spec, calling(replica), [x], [(c.output_shape(replica, x.shape), x.axes)], weights
    )
    return [activate(c, f"{layer.name}_activation", layer.activation, y)]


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
