"""Approximate inverses, each of which maps (systems, columns, n) residuals to vectors of the same shape."""
