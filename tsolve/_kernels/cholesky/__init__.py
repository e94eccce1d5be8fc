"""Supernodal Cholesky on the host, whatever device the matrix is on. Everything here takes NumPy arrays.

`ordering` or `dissection` orders the unknowns, `tree` finds what the factor would cost, `panels` lays it out, and
`numeric` fills it, solves with it and inverts it. Only the last reads the matrix's values. Unknowns are numbered in
int32 and offsets are int64, whatever the pattern's index dtype, so each kernel is compiled once, or once for real and
once for complex values.
"""
