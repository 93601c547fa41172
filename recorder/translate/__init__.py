"""From Keras's layers, losses and optimizers to INI sections. Anything else is refused by name."""
