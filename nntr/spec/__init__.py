"""The typed description of a model: INI in and out, node order and shapes. No mathematics."""
