"""What every layer of the port is given, and two ways to overrule autograd."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

Tensor = Any


class Bug(NamedTuple):
    id: str = ""
    layer: str | None = None  # None plants it in every layer that it fits
    factor: float = 0.5  # for the bugs that multiply by a constant, or add one

    def at(self, layer: str) -> "Bug":
        return self if self.layer in (None, layer) else NO_BUG


NO_BUG = Bug()


@dataclass
class Call:
    """One layer's forward pass. Tensors have the golden's shapes."""

    spec: Any
    inputs: list[Tensor]
    weights: dict[str, Tensor]
    mask: Tensor | None  # (batch, time), true at the real steps
    bug: Bug
    by_hand: bool  # whether a sequence layer uses the hand-written backward pass
    learning_rate: float
    leftovers: dict[str, Any]  # what a buggy layer keeps from one iteration to the next
    rewritten: dict[str, Tensor] = field(default_factory=dict)  # moving statistics and states


class _HandWritten(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, back: Any, outputs: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        context.back = back
        return tuple(output.detach().clone() for output in outputs)

    @staticmethod
    def backward(context: Any, *dys: Tensor) -> tuple[Tensor, ...]:
        return None, None, *context.back(*dys)


def with_backward(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], back: Callable[..., Sequence[Tensor]]
) -> tuple[Tensor, ...]:
    """The outputs, with `back(*dys)` as their derivatives by the inputs."""
    return _HandWritten.apply(back, outputs, *inputs)


def on_backward(x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """x, whose derivative passes through `change` on its way back."""
    return with_backward([x], [x], lambda dy: [change(dy)])[0]
