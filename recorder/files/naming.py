"""Keras makes no model of operations that share a name, as those of opened-up models may."""

from itertools import count
from typing import Any

from recorder.framework import Tensor, keras
from recorder.keras_private import node_of


def name_apart(outputs: list[Tensor]) -> None:
    """Number the namesakes among all that feed these tensors. A layer keeps its name first."""
    operations = sorted(_operations(outputs), key=lambda each: not isinstance(each, keras.Layer))
    taken = {operation.name for operation in operations}
    seen: set[str] = set()
    for operation in operations:
        if operation.name in seen:
            numbered = (f"{operation.name}_{number}" for number in count(1))
            operation.name = next(name for name in numbered if name not in taken)
            taken.add(operation.name)
        seen.add(operation.name)


def _operations(outputs: list[Tensor]) -> list[Any]:
    """Roughly from the inputs to the outputs."""
    found: dict[int, Any] = {}
    visited: set[int] = set()
    tensors = list(outputs)
    while tensors:
        node = node_of(tensors.pop())
        if node.key not in visited:
            visited.add(node.key)
            found[id(node.operation)] = node.operation
            arguments = keras.tree.flatten([node.args, node.kwargs])
            tensors += [x for x in arguments if isinstance(x, keras.KerasTensor)]
    return list(reversed(found.values()))
