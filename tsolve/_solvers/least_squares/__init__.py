"""Least squares in any units, to a bound on the error of x."""
