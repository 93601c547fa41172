"""Keras makes no model of operations that share a name, as those of opened-up models may."""

from itertools import count

from recorder.files.graph import nodes_behind
from recorder.framework import Tensor, keras


def name_apart(outputs: list[Tensor]) -> None:
    """Number the namesakes among all that feed these tensors. A layer keeps its name first."""
    distinct = {id(node.operation): node.operation for node in nodes_behind(outputs)}
    operations = sorted(distinct.values(), key=lambda each: not isinstance(each, keras.Layer))
    taken = {operation.name for operation in operations}
    seen: set[str] = set()
    for operation in operations:
        if operation.name in seen:
            numbered = (f"{operation.name}_{number}" for number in count(1))
            operation.name = next(name for name in numbered if name not in taken)
            taken.add(operation.name)
        seen.add(operation.name)
