"""Get a candidate trace from the user's code: a program, or Python layers."""
