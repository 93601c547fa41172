"""Optimizers that differ from Keras 3's in one detail."""

from typing import Any

from recorder.framework import Tensor, keras, tf
from recorder.keras_private import rmsprop_momentum, rmsprop_velocity


class TorchAdam(keras.optimizers.Adam):
    """Adam as in the paper and PyTorch, which is nntrainer's `torch_ref`."""

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        # Keras adds epsilon to the uncorrected root; scaled so, it meets the corrected one.
        epsilon: float = self.epsilon
        self.epsilon: Tensor = epsilon * tf.sqrt(
            1 - tf.pow(self.beta_2, tf.cast(self.iterations + 1, tf.float32))
        )
        super().update_step(gradient, variable, learning_rate)
        self.epsilon = epsilon


class EpsilonOutsideRMSprop(keras.optimizers.RMSprop):
    """RMSprop as in PyTorch and in Keras before 2.11."""

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        velocity = rmsprop_velocity(self, variable)
        self.assign(velocity, self.rho * velocity + (1 - self.rho) * tf.square(gradient))
        step = learning_rate * gradient / (tf.sqrt(velocity) + self.epsilon)
        if self.momentum:
            momentum = rmsprop_momentum(self, variable)
            self.assign(momentum, self.momentum * momentum + step)
            step = momentum
        self.assign_sub(variable, step)


class NntrainerSGD(keras.optimizers.SGD):
    """SGD under nntrainer's layer keys of these names, set alike on every layer."""

    def __init__(self, learning_rate: float, layer_keys: dict[str, Any], **options: Any) -> None:
        super().__init__(learning_rate, **options)
        self.layer_keys = dict(layer_keys)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"layer_keys": dict(self.layer_keys)}

    def apply(self, grads: list[Tensor], trainable_variables: list[Any]) -> None:
        keys = self.layer_keys
        if limit := keys.get("clip_grad_by_norm"):
            scale = tf.minimum(1.0, limit / (tf.linalg.global_norm(grads) + 1e-6))
            grads = [gradient * scale for gradient in grads]
        matrices = keys.get("weight_decay", 0) + keys.get("weight_regularizer_constant", 0)
        decayed = [
            gradient
            + variable * (keys.get("bias_decay", 0) if "bias" in variable.name else matrices)
            for gradient, variable in zip(grads, trainable_variables)
        ]
        super().apply(decayed, trainable_variables)
