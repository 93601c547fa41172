"""In an inference golden, a call that we cannot translate is recorded as Keras computes it."""

from nntr.errors import require
from nntr.spec.opaque import OpaqueSpec
from recorder.framework import KerasLayer
from recorder.observer import Seen
from recorder.translate.context import Context
from recorder.translate.plan import Value, axes_as_they_are

# Stands for a mask that an opaque layer made. Whatever obeys it must be opaque too.
UNKNOWN_MASK = ("",)


def opaque(c: Context, layer: KerasLayer, inputs: list[Value], seen: Seen) -> list[Value]:
    """`seen` is any run of the model on inputs of the right shapes."""
    shapes = [seen.values[tensor].shape for tensor in c.call.outputs]
    batch = inputs[0].shape[0]
    for shape in shapes:
        has_rows = shape[:1] == (batch,) and all(shape)
        require(
            has_rows, f"an output of shape {shape}, without a row per sample, is not implemented"
        )
    spec = OpaqueSpec(
        name=layer.name,
        keras_class="".join(filter(str.isalnum, type(layer).__name__)) or "layer",
        output_sizes=tuple("x".join(map(str, shape[1:] or (1,))) for shape in shapes),
        stateful=id(c.call.operation) in seen.remembering,
        rounding=(0.0,) * len(shapes),  # measured once the inputs are chosen
    )
    outputs = [(shape, axes_as_they_are(len(shape))) for shape in shapes]
    ys = c.plan.add(spec, lambda xs, mask: xs[-len(shapes) :], inputs, outputs)
    c.opaque_tensors[ys[0].step] = c.call.outputs
    # Most layers hand on the mask that they got. The recording is checked against Keras's output.
    known = inputs[0].mask if not c.distrusts_masks else ()
    return [
        y._replace(mask=known or UNKNOWN_MASK) if tensor in seen.masked else y
        for y, tensor in zip(ys, c.call.outputs)
    ]
