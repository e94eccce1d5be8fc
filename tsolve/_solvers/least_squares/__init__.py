"""Least squares by LSMR, to a bound on the error of x."""
