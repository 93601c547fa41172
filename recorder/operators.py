"""`+`, `-` and `*` between two Keras tensors, which Keras keeps as operations and not as layers."""

from typing import Any

from recorder.framework import Tensor, keras
from recorder.keras_private import stock_operation_name

_FUNCTIONS = {"Add": keras.ops.add, "Subtract": keras.ops.subtract, "Multiply": keras.ops.multiply}


class Operator(keras.layers.Layer):
    """Stands for the operation `kind`. Unlike the layer of that name, it knows no masks."""

    def __init__(self, kind: str, **options: Any) -> None:
        super().__init__(**options)
        self.kind = kind

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"kind": self.kind}

    def call(self, inputs: list[Tensor]) -> Tensor:
        return _FUNCTIONS[self.kind](*inputs)


def as_layer(operation: Any) -> Any:
    """Anything but these three operations is returned as it is."""
    kind = stock_operation_name(operation)
    return Operator(kind, name=operation.name, dtype="float32") if kind in _FUNCTIONS else operation
