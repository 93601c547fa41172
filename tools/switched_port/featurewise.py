"""PReLU, rescaling, and normalization by fixed statistics."""

from tools.switched_port.base import Call, Tensor


def _spread(call: Call, name: str) -> Tensor:
    sizes = enumerate(call.inputs[0].shape)
    return call.weights[name].reshape([size if n in call.spec.axis else 1 for n, size in sizes])


def prelu(call: Call) -> list[Tensor]:
    (x,) = call.inputs
    return [x.relu() - _spread(call, "alpha") * (-x).relu()]


def rescaling(call: Call) -> list[Tensor]:
    return [call.inputs[0] * _spread(call, "scale") + _spread(call, "offset")]


def normalization(call: Call) -> list[Tensor]:
    (x,), mean = call.inputs, _spread(call, "mean")
    deviation = _spread(call, "variance").sqrt().clamp(min=call.spec.least_deviation)
    return [mean + x * deviation if call.spec.invert else (x - mean) / deviation]
