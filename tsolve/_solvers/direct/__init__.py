"""Sparse Cholesky, LDLᵀ and LU factorisations, with determinants and the Cholesky factor from them."""
