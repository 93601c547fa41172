"""What the oracle layers share."""

from typing import Any

from recorder.framework import keras

# Bidirectional copies its layer through Keras's serialization, which must know our classes.
registered = keras.saving.register_keras_serializable(package="nntr")


class Oracle(keras.layers.Layer):
    """A layer whose options are its attributes and its config."""

    def __init__(self, options: dict[str, Any], **base: Any) -> None:
        super().__init__(**base)
        self._option_names = tuple(options)
        for name, value in options.items():
            setattr(self, name, value)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {name: getattr(self, name) for name in self._option_names}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Oracle":
        if isinstance(config.get("cell"), dict):
            config = config | {"cell": keras.saving.deserialize_keras_object(config["cell"])}
        return cls(**config)

    def parameter(self, name: str, *shape: int) -> Any:
        return self.add_weight(shape=shape, initializer="glorot_uniform", name=name)

    def stored_mask(self, name: str, *shape: int) -> Any:
        return self.add_weight(shape=shape, initializer="ones", name=name, trainable=False)
