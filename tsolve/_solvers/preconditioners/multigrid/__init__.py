"""Smoothed aggregation (Vaněk, Mandel and Brezina, 1996).

`aggregation` groups the nodes, `coarsening` holds what a pattern keeps of each level, `levels` puts the numbers in,
and `cycle` turns the levels into sweeps. `hierarchy` decides when to choose the aggregates anew, and `preconditioner`
is the solver.
"""
