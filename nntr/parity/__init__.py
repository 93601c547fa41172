"""The judge: node by node, and in lockstep. Results are data; tolerances live here alone."""
