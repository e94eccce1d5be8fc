"""Sparse Cholesky and LU factorisations, and the log-determinant."""
