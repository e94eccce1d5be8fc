"""Smoothed aggregation (Vaněk, Mandel and Brezina, 1996).

Once for a pattern: `fields` says which unknowns form a node, and `nodes` turns the matrix into blocks. `grid` is the
pattern of one level, with the `partition` of its nodes among any ranks. `strength` weighs its edges, `aggregation`
groups its nodes, `coarsening` finds the next pattern, and `tentative` cuts the near-nullspace into the groups.
`aggregates` is all that the pattern keeps, and `resetup` decides when to choose it anew.

For each set of values: `levels` puts the numbers in, and `coarsest` inverts the last level. `cycle` turns them into
sweeps of `chebyshev`'s smoother, in the `precision` that suffices and with any `exchanges` between ranks. `hierarchy`
holds the result.

`options` is what the user can set, `advice` is when "auto" uses multigrid, and `preconditioner` is the solver.
"""
