"""Matrices and vectors whose rows are spread over several processes."""
