"""The parts of `tsolve.compat`. They reach the rest of the library only through its public names."""
