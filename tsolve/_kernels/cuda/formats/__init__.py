"""The storage formats in which the solvers hold a matrix, with its packing, product and residual."""
