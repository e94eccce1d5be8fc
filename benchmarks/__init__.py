"""Benchmarks through the public interface. `python -m benchmarks --help` lists them."""
