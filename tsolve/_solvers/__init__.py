"""Everything that solves. `protocol.py` is the interface, and `registry.py` lists the methods and preconditioners."""
