"""Each module is a suite. Its `run` takes a Bench, and the first line of its docstring is its help."""
