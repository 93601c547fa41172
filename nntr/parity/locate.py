"""Where a tensor is wrong: its place in causal order, its worst element, its steps and gates."""

import numpy as np

from nntr.parity.distances import gap
from nntr.parity.results import Check, Mismatch, Phase
from nntr.spec.base import LayerSpec
from nntr.spec.graph import Graph, Node, Slot
from nntr.trace.base import Array, address

PHASES: dict[str, Phase] = {
    "input": "forward", "label": "forward", "output": "forward", "loss": "loss",
    "gradient": "backward", "dx": "backward", "weight": "update",
}  # fmt: skip


def causal_order(graph: Graph) -> list[str]:
    """An iteration's tensors in the order that training produces them."""
    losses = [node.outputs[0] for node in graph.losses]
    keys = [key for node in graph.nodes if node.consumers for key in node.outputs]
    if not graph.training:
        return keys
    keys += graph.optional + losses
    keys += [node.penalty for node in graph.nodes if node.penalty]
    for node in reversed(graph.nodes):
        keys += node.gradients.values() if node.stores_weights else ()
        keys += (dx for dx in node.derivatives if dx not in graph.unstored)
    owners = [node for node in reversed(graph.nodes) if node.stores_weights]
    return keys + [key for node in owners for key in node.weights.values()]


def time_axis(spec: LayerSpec, slot: Slot) -> int | None:
    sequential = spec.loops_over_time or spec.mask_sources()
    if sequential and slot.kind in ("output", "dx") and slot.shape[spec.time_axis()] > 1:
        return spec.time_axis()
    return None


def gate_names(node: Node, slot: Slot) -> tuple[str, ...]:
    """The gates along the tensor's last axis, if it has more than one."""
    gates, gated = node.spec.gates(), slot.kind in ("gradient", "weight")
    return gates if gated and slot.tensor in node.gradients and len(gates) > 1 else ()


def largest_along(errors: Array, axis: int) -> Array:
    return np.moveaxis(errors, axis, 0).reshape(errors.shape[axis], -1).max(axis=1)


def largest_by_gate(errors: Array, gates: int) -> Array:
    return largest_along(errors.reshape(-1, gates, errors.shape[-1] // gates), 1)


def describe(
    graph: Graph,
    check: Check,
    iteration: int,
    key: str,
    *,
    got: Array,
    expected: Array,
    allowed: Array | float,
    term: str,
    slack: float = 0.0,
) -> Mismatch:
    slot = graph.slots[key]
    node = graph.node(slot.layer)
    errors = np.nan_to_num(gap(got.astype(np.float64), expected, slack), nan=np.inf, posinf=np.inf)
    wrong = np.asarray(~(errors <= allowed))
    worst = np.unravel_index(
        np.argmax(errors / allowed if np.ndim(allowed) else errors), slot.shape
    )
    axis, gates = time_axis(node.spec, slot), gate_names(node, slot)
    # Tensors are reported as their users see them, without nntrainer's idle channel axis.
    shown = [
        n for n in range(len(slot.shape)) if len(slot.shape) < 4 or n != 1 or slot.shape[n] > 1
    ]
    return Mismatch(
        iteration=max(iteration, 0),
        layer=slot.layer,
        phase="forward" if check == "anchor" else PHASES[slot.kind],
        tensor=slot.tensor,
        kind=slot.kind,
        address=address(iteration, key),
        check=check,
        shape=tuple(slot.shape[n] for n in shown),
        wrong=int(wrong.sum()),
        size=slot.size,
        index=tuple(int(worst[n]) for n in shown),
        got=float(got[worst]),
        expected=float(expected[worst]),
        allowed=float(np.broadcast_to(allowed, slot.shape)[worst] + slack * abs(expected[worst])),
        allowed_by=term,
        steps=None if axis is None else np.flatnonzero(largest_along(wrong, axis)).tolist(),
        step_count=0 if axis is None else slot.shape[axis],
        gates=[g for g, bad in zip(gates, largest_by_gate(wrong, len(gates))) if bad]
        if gates
        else None,
    )
