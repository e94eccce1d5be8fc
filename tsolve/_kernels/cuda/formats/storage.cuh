// The storage that the pattern chose. Kernels that iterate are written once, against `reduce_rows`.
#pragma once
#if BALANCED
#include "balanced_csr.cuh"
using Matrix = BalancedCsr;
#elif RESIDENT
#include "resident_ell.cuh"
using Matrix = ResidentEll;
#else
#include "sliced_ell.cuh"
using Matrix = SlicedEll;
#endif

// For each row i, call finish(i, fetch(i), (A x)[i]).
template <class Vector, class Fetch, class Finish>
void multiply(Team& team, const Matrix& A, const Value* values, Vector x, Fetch fetch, Finish finish) {
  A.reduce_rows(team, values, [=](Value a, Index col) { return a * x[col]; }, fetch, finish);
}
