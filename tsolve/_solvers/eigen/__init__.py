"""A few eigenpairs of a Hermitian pencil, A x = λ M x. Vectors are the columns of (n, m) tensors."""
