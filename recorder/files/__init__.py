"""Saved models, read as data: we never let Keras deserialize a file, so no code in it can run."""
