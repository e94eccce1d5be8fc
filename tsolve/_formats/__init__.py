"""File formats. SciPy converts the numbers, but only once the file has been checked: it trusts what it is given.

A malformed file raises a ValueError with the cause, to which `tsolve.io.read` adds the file's name.
"""
