"""Smoothed aggregation (Vaněk, Mandel and Brezina, 1996).

`strength` weighs the edges, `aggregation` groups the nodes, `coarsening` holds what a pattern keeps of each level,
`levels` puts the numbers in, and `cycle` turns the levels into sweeps of `chebyshev`'s smoother. `hierarchy` decides
when to choose the aggregates anew, `options` is what the user can set, and `preconditioner` is the solver.
"""
