"""Every use of a name that is no part of Keras's public interface.

A new Keras may drop any of them. tests/test_keras_private.py then says which.
"""

from typing import Any, NamedTuple

from recorder.framework import Tensor, keras


class KerasNode(NamedTuple):
    """One call of a layer or an operation on symbolic tensors."""

    key: int  # the same for all the outputs of one call
    operation: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Tensor]


def operation_of(tensor: Tensor) -> Any:
    """The layer or operation that made a symbolic tensor."""
    return tensor._keras_history.operation


def node_of(tensor: Tensor) -> KerasNode:
    """The call that made a symbolic tensor."""
    operation, index, _ = tensor._keras_history
    node = operation._inbound_nodes[index]
    return KerasNode(id(node), operation, node.arguments.args, node.arguments.kwargs, node.outputs)


def mask_of(tensor: Tensor) -> Tensor | None:
    """The mask that Keras passes along with a tensor."""
    return getattr(tensor, "_keras_mask", None)


def layers_within(operation: Any) -> list[Any]:
    """A layer, and then depth first every layer that it holds. An operation has none."""
    is_layer = isinstance(operation, keras.layers.Layer)
    return list(operation._flatten_layers()) if is_layer else []


def stock_operation_name(operation: Any) -> str:
    """The class behind a function of keras.ops, such as NotEqual. Empty for anything else."""
    kind = type(operation)
    return kind.__name__ if kind.__module__.startswith("keras.src.ops") else ""


def excludes_from_weight_decay(optimizer: Any) -> bool:
    """Whether exclude_from_weight_decay() was given variables or names. No config says so."""
    variables = getattr(optimizer, "_exclude_from_weight_decay", None)
    names = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    return bool(variables or names)


def rmsprop_velocity(optimizer: Any, variable: Any) -> Any:
    """The running mean of the variable's squared gradient."""
    return optimizer._velocities[optimizer._get_variable_index(variable)]


def rmsprop_momentum(optimizer: Any, variable: Any) -> Any:
    """The variable's last step. Only an RMSprop with momentum keeps it."""
    return optimizer._momentums[optimizer._get_variable_index(variable)]
