"""Say when a recorded run is too weak to judge a port, and what to change."""

from collections.abc import Iterator

import numpy as np

from nntr.spec.graph import Graph, Node
from nntr.spec.recurrent import Sequence
from nntr.trace.base import Frame

# The pre-activation past which each bounded activation is nearly flat.
_FLAT_BEYOND = {"sigmoid": 5, "tanh": 3, "hard_sigmoid": 3, "hard_sigmoid_keras2": 2.5}
_MOST_FLAT = 0.5
_MOST_GROWTH = 10


def hidden_recurrence(graph: Graph, initial: Frame, first: Frame) -> Iterator[str]:
    for node in graph.nodes:
        if not isinstance(node.spec, Sequence):
            continue
        starts_from_zero = len(node.inputs) == 1 and not node.spec.stateful
        if graph.slots[node.inputs[0]].shape[2] == 1 and starts_from_zero:
            yield (
                f"{node.name} runs for one time step from a zero state, so its recurrence is not "
                "tested. Record three steps or more (--time)."
            )
        if (share := _flat_share(node, node.spec, initial, first)) > _MOST_FLAT:
            yield (
                f"{share:.0%} of {node.name}'s gates are saturated, which hides faults behind "
                "them. Give inputs of the scale that it was trained on, or smaller (--data)."
            )


def divergence(losses: list[float]) -> Iterator[str]:
    if max(losses) > _MOST_GROWTH * losses[0]:
        yield (
            f"The loss diverges, from {losses[0]:.3g} to {max(losses):.3g}, so later iterations "
            "are mostly noise. Lower the learning rate (--optimizer sgd:0.001) or --iterations."
        )


def _flat_share(node: Node, spec: Sequence, initial: Frame, first: Frame) -> float:
    """An estimate from the input's share of the pre-activations alone."""
    activation = spec.hidden_state_activation if spec.cell == "rnn" else spec.recurrent_activation
    biases = [initial[key] for name, key in node.weights.items() if name.startswith("bias")]
    driven = first[node.inputs[0]] @ initial[node.weights["weight_ih"]] + sum(biases)
    return float(np.mean(np.abs(driven) > _FLAT_BEYOND.get(activation, np.inf)))
