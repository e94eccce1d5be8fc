"""Benchmarks through the public interface. Run each as a module, such as `python -m benchmarks.krylov`."""
