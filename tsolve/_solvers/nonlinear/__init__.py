"""Nonlinear equations: their Jacobians, and Newton's method."""
