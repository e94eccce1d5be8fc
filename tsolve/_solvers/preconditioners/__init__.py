"""Approximate inverses. Each maps (systems, columns, n) residuals to vectors of the same shape."""
