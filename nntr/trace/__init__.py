"""Traces: tensor addresses, and one module per file format."""
