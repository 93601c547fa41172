"""A golden's chain of RNN, GRU, LSTM and dense layers, ported to PyTorch and trained there.

nntr verify goldens/revealing/lstm.info --run 'python examples/pytorch/port.py {golden} {out}'
"""

import math
import sys
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import nntr

Tensor = Any
Arrays = dict[str, Any]
ACTIVATIONS = {"tanh": torch.tanh, "relu": torch.relu, "sigmoid": torch.sigmoid}


class Ported:
    """A layer's parameters under the golden's names, in PyTorch's layout."""

    def __init__(self, spec: Any, weights: Arrays) -> None:
        self.spec = spec
        self.parameters = {
            name: nn.Parameter(self.convert(torch.tensor(weight)))
            for name, weight in weights.items()
        }

    def convert(self, weight: Tensor, back: bool = False) -> Tensor:
        """PyTorch's matrices are transposed, and its GRU has the reset gate first."""
        weight = weight if back else weight.t()
        if self.spec.type == "gru":
            first, second, candidate = weight.chunk(3)
            weight = torch.cat([second, first, candidate])
        return (weight.t() if back else weight).contiguous()

    def __call__(self, x: Tensor) -> Tensor:
        if self.spec.type == "fully_connected":
            return functional.linear(x, *self.parameters.values())
        if self.spec.type == "activation":
            return ACTIVATIONS[self.spec.activation](x)
        if self.spec.type == "input":
            return x.clone()
        w, r, bias, *second = self.parameters.values()
        # Where Keras has one bias, PyTorch's second must stay zero, or their sum learns too fast.
        weights = (w, r, bias, second[0] if second else torch.zeros_like(bias))
        h = self.stock(x, weights) if self.has_stock_module() else self.stepwise(x, *weights)
        return h if self.spec.return_sequences else h[:, -1:]

    def has_stock_module(self) -> bool:
        spec = self.spec
        return spec.type == "rnn" or (spec.hidden_state_activation == "tanh" and spec.reset_after)

    def stock(self, x: Tensor, weights: tuple[Tensor, ...]) -> Tensor:
        kind = {"rnn": nn.RNN, "gru": nn.GRU, "lstm": nn.LSTM}[self.spec.type]
        options = {"nonlinearity": self.spec.hidden_state_activation} if kind is nn.RNN else {}
        module = kind(x.shape[2], self.spec.unit, batch_first=True, **options)
        names = ("weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0")
        return torch.func.functional_call(module, dict(zip(names, weights)), x)[0]

    def stepwise(self, x: Tensor, w: Tensor, r: Tensor, bi: Tensor, bh: Tensor) -> Tensor:
        """For what nn.GRU and nn.LSTM lack: relu, and a GRU that resets before the product."""
        act, states = ACTIVATIONS[self.spec.hidden_state_activation], []
        h = c = torch.zeros(len(x), self.spec.unit)
        for driven in functional.linear(x, w, bi).unbind(1):
            inner = functional.linear(h, r, bh)
            if self.spec.type == "lstm":
                i, f, g, o = (driven + inner).chunk(4, 1)
                c = f.sigmoid() * c + i.sigmoid() * act(g)
                h = o.sigmoid() * act(c)
            else:
                reset, update, _ = (driven + inner).sigmoid().chunk(3, 1)
                gated = (
                    reset.repeat(1, 3) * inner
                    if self.spec.reset_after
                    else functional.linear(reset * h, r, bh)
                )
                h = torch.lerp(act((driven + gated).chunk(3, 1)[2]), h, update)
            states.append(h)
        return torch.stack(states, 1)


def loss_of(spec: Any, y: Tensor, label: Tensor) -> Tensor:
    if spec.type == "cross_softmax":
        return functional.cross_entropy(y.flatten(0, 1), label.flatten(0, 1))
    by_type: dict[str, Any] = {
        "mse": functional.mse_loss,
        "cross_sigmoid": functional.binary_cross_entropy_with_logits,
    }
    return by_type[spec.type](y, label)


def optimizer_for(spec: Any, parameters: list[Tensor]) -> Any:
    if spec.type == "adam":
        return torch.optim.Adam(
            parameters, spec.learning_rate, (spec.beta1, spec.beta2), spec.epsilon
        )
    if spec.type == "rmsprop":
        return torch.optim.RMSprop(parameters, spec.learning_rate, spec.rho, spec.epsilon)
    return torch.optim.SGD(parameters, spec.learning_rate, spec.momentum, nesterov=spec.nesterov)


def step(optimizer: Any, spec: Any, count: int) -> None:
    """PyTorch's optimizers put epsilon elsewhere than Keras's."""
    if spec.type == "adam" and not spec.torch_ref:
        optimizer.param_groups[0]["eps"] = spec.epsilon / math.sqrt(1 - spec.beta2**count)
    if spec.type != "rmsprop" or spec.epsilon_outside:
        optimizer.step()
        return
    with torch.no_grad():
        for weight in optimizer.param_groups[0]["params"]:
            v = optimizer.state[weight].setdefault("v", torch.zeros_like(weight))
            v.mul_(spec.rho).addcmul_(weight.grad, weight.grad, value=1 - spec.rho)
            weight -= spec.learning_rate * weight.grad * torch.rsqrt(v + spec.epsilon)


def train(path: Any) -> Arrays:
    """Every tensor of the run, by address. Only the golden's `initial/` tensors are read."""
    golden = nntr.load(path)
    *nodes, end = golden.graph.nodes
    layers = {
        node.name: Ported(
            node.spec, {n: golden[f"initial/{key}"] for n, key in node.weights.items()}
        )
        for node in nodes
    }
    x, label = (
        torch.tensor(golden[f"initial/{key}"][:, 0]) for key in (nodes[0].inputs[0], end.inputs[1])
    )
    settings = golden.graph.model.optimizer
    optimizer = optimizer_for(
        settings, [p for layer in layers.values() for p in layer.parameters.values()]
    )
    trace: Arrays = {}
    for iteration in range(golden.iterations):
        optimizer.zero_grad()
        flow = [x.clone().requires_grad_()]
        for layer in layers.values():
            flow.append(layer(flow[-1]))
            flow[-1].retain_grad()
        loss = loss_of(end.spec, flow[-1], label)
        loss.backward()
        step(optimizer, settings, iteration + 1)

        tensors = {f"{end.name}/loss": loss}
        for (name, layer), before, after in zip(layers.items(), flow, flow[1:]):
            tensors |= {f"{name}/output": after, f"{name}/dx": before.grad}
            for weight, parameter in layer.parameters.items():
                tensors[f"{name}/{weight}.grad"] = layer.convert(parameter.grad, back=True)
                tensors[f"{name}/{weight}"] = layer.convert(parameter, back=True)
        trace |= {
            f"{iteration}/{key}": value.detach().numpy().copy() for key, value in tensors.items()
        }
    return trace


if __name__ == "__main__":
    np.savez(sys.argv[2], **train(sys.argv[1]))
