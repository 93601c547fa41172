"""Graph execution, optimizers and the training loop."""
