"""Whole Krylov iterations, each as one kernel."""
