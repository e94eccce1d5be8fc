"""Krylov methods. They only iterate: refinement decides whether a result is good enough."""
