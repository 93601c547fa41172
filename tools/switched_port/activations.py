"""Activations and their slopes."""

from collections.abc import Callable

import torch
from torch.nn import functional

from tools.switched_port.base import Bug, Call, Tensor, with_backward

Function = Callable[[Tensor], Tensor]

FUNCTIONS: dict[str, Function] = {
    "none": torch.clone,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "swish": functional.silu,
    "gelu": functional.gelu,
    "tanh_gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "sigmoid_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "softplus": functional.softplus,
    "elu": functional.elu,
    "selu": functional.selu,
    "mish": functional.mish,
    "hard_sigmoid": lambda x: (x / 6 + 0.5).clamp(0, 1),
    "hard_sigmoid_keras2": lambda x: (0.2 * x + 0.5).clamp(0, 1),
    "relu6": functional.relu6,
    "hard_swish": functional.hardswish,
    "softsign": functional.softsign,
    "softmax": lambda x: x.softmax(-1),
}
SLOPES_FROM_OUTPUT: dict[str, Function] = {
    "sigmoid": lambda y: y * (1 - y),
    "tanh": lambda y: 1 - y * y,
}
OTHER_HARD_SIGMOID = {"hard_sigmoid": "hard_sigmoid_keras2", "hard_sigmoid_keras2": "hard_sigmoid"}


def _pade_tanh(x: Tensor) -> Tensor:
    x = x.clamp(-3, 3)
    return x * (27 + x * x) / (27 + 9 * x * x)


class Activation:
    def __init__(self, name: str, bug: Bug, negative_slope: float = 0.01) -> None:
        if bug.id == "hard-sigmoid-slope":
            name = OTHER_HARD_SIGMOID.get(name, name)
        if bug.id == "leaky-relu-slope":
            negative_slope = 0.2 if negative_slope == 0.01 else 0.01
        self.name, self.bug, self.negative_slope = name, bug, negative_slope

    def __call__(self, x: Tensor) -> Tensor:
        y = self.value(x)
        slope = self.wrong_slope(x.detach(), y.detach()) if self.bug.id else None
        return y if slope is None else with_backward([y], [x], lambda dy: [dy * slope])[0]

    def value(self, x: Tensor) -> Tensor:
        if self.bug.id == "activation-approximated" and self.name == "tanh":
            return _pade_tanh(x)
        if self.bug.id == "activation-approximated" and self.name == "sigmoid":
            return 0.5 + 0.5 * _pade_tanh(x / 2)
        if self.bug.id == "swish-in-place" and self.name == "swish":
            x = torch.sigmoid(x)
            return x * x
        if self.name == "leaky_relu":
            return functional.leaky_relu(x, self.negative_slope)
        return FUNCTIONS[self.name](x)

    def slope(self, x: Tensor, y: Tensor) -> Tensor:
        """The elementwise derivative where the input is x and the output y."""
        if self.name in SLOPES_FROM_OUTPUT:
            return SLOPES_FROM_OUTPUT[self.name](y)
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(self.value(x).sum(), x)[0]

    def wrong_slope(self, x: Tensor, y: Tensor) -> Tensor | None:
        from_output = SLOPES_FROM_OUTPUT.get(self.name)
        match self.bug.id:
            case "activation-derivative-twice" if from_output:
                return from_output(self.value(y))
            case "derivative-at-input" if from_output:
                return from_output(x)
            case "derivative-at-output" if not from_output and self.name != "softmax":
                return self.slope(y, y)
            case "activation-derivative-missing":
                return torch.ones_like(x)
            case "activation-derivative-wrong":
                return SLOPES_FROM_OUTPUT["sigmoid" if self.name == "tanh" else "tanh"](y)
            case "softmax-derivative-diagonal" if self.name == "softmax":
                return y * (1 - y)
        return None


def chosen(name: str, bug: Bug) -> str:
    """The activation that the port takes where the model names this one."""
    if bug.id == "activation-wrong":
        return "elu" if name == "relu" else "relu"
    return name


def activation(call: Call) -> list[Tensor]:
    name = chosen(call.spec.activation, call.bug)
    y = Activation(name, call.bug, call.spec.negative_slope)(call.inputs[0])
    return [y if call.spec.max_value is None else y.clamp(max=call.spec.max_value)]
