"""The analysis of a pattern, on the host whatever device the matrix is on. Everything here takes NumPy arrays.

`matching` finds large pivots, `ordering` or `dissection` orders the unknowns, `tree` finds what the factors would cost,
and `fronts` lays them out. Unknowns are numbered in int32 and offsets are int64, whatever the pattern's index dtype, so
each kernel is compiled once.
"""
