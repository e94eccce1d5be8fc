"""Ways to reduce a residual. They only iterate: the driver decides when an answer is good enough."""
