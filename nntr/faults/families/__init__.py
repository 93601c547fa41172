"""The faults themselves, one module per family."""
