"""The multifrontal factorisation on a GPU. `_kernels/multifrontal` gives the mathematics and the layout.

The tree is taken a level at a time. Each launch does one phase for all fronts of that level and all copies of the
pattern, with a block of threads for each tile. Every sum is gathered in a fixed order, so the bits repeat.
"""
