"""Linear maps as the solvers see them: stored, matrix-free, sharded and augmented. `protocol.py` is their interface."""
