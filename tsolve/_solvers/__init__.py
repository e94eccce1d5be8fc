"""The numerical contract: choose a method, run it, check the true residual, and explain a failure."""
