"""Sparse matrices: `Pattern`, `SparseMatrix`, and their products and algebra with the derivative rules."""
