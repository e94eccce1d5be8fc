"""Sparse Cholesky, LDLᵀ and LU factorisations, and the log-determinant."""
