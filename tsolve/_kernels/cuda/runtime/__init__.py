"""Compile and launch kernels, and the headers that all kernels share."""
