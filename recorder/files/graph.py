"""Walk a rebuilt model's graph, with the operations that compute its masks."""

from recorder.framework import Tensor, keras
from recorder.keras_private import KerasNode, node_of


def nodes_behind(outputs: list[Tensor]) -> list[KerasNode]:
    """Every call that feeds these tensors, roughly from the inputs to the outputs."""
    found: dict[int, KerasNode] = {}
    unvisited = list(outputs)
    while unvisited:
        tensor = unvisited.pop()
        if isinstance(tensor, keras.KerasTensor) and (node := node_of(tensor)).key not in found:
            found[node.key] = node
            unvisited += keras.tree.flatten([node.args, node.kwargs])
    return list(reversed(found.values()))
