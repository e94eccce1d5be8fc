// From CSR to sliced ELL: the offsets once for each pattern, and the values, with a survey of them, for each solve.
#include "sliced_ell.cuh"

// For each slice, call put(slot, row, entry) on this lane's slots, where entry is -1 for padding, and then
// finish(row, is_long, owns).
template <class Put, class Finish>
void deal_entries(const Team& team, const SlicedEll& A, const Index* starts, Put put, Finish finish) {
  const int lane = threadIdx.x % WARP;
  for (Index s = team.thread() / WARP; s < A.slice_count; s += team.threads() / WARP) {
    const Slice slice = A.slices[s];
    const Index row = A.row_of(s, lane);
    const bool is_long = s >= A.shared_slices(), owns = slice.owners >> lane & 1;
    const int64 end = is_long || owns ? starts[row + 1] : 0;
    int64 entry = starts[row] + int64(is_long ? lane : 0);
#pragma unroll 4
    for (int k = 0; k < slice.width; ++k, entry += is_long ? WARP : 1) {
      put(slice.start + int64(k) * WARP + lane, row, entry < end ? entry : -1);
    }
    finish(row, is_long, owns);
  }
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1)
    fill_offsets(Crew crew, SlicedEll A, const Index* starts, const Index* cols, Offset* offsets) {
  deal_entries(
      Team(crew), A, starts, [=](int64 slot, Index row, int64 entry) { offsets[slot] = entry < 0 ? 0 : cols[entry] - row; },
      [](Index, bool, bool) {});
}

inline Value value_at(const Index* starts, const Index* cols, const Value* values, Index row, Index col) {
  Index low = starts[row], high = starts[row + 1];
  while (low < high) {
    const Index middle = low + (high - low) / 2;
    if (cols[middle] == col) return values[middle];
    if (cols[middle] < col) low = middle + 1;
    else high = middle;
  }
  return Value(0);
}

struct RowSums {
  double norm, asymmetry;
  Value pivot;
  friend RowSums operator+(RowSums a, RowSums b) { return {a.norm + b.norm, a.asymmetry + b.asymmetry, a.pivot + b.pivot}; }
};

// A negative `asymmetry_allowed` skips the test for symmetry. It is in epsilons of each row's 1-norm.
extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1)
    pack(Crew crew, SlicedEll A, const Index* __restrict__ starts, const Index* __restrict__ cols,
         const Value* __restrict__ values, Value* __restrict__ packed, Value* __restrict__ pivots,
         int64 asymmetry_allowed, double* found) {
  Team team(crew);
  const int64 system = crew.task();
  values += system * starts[A.n], packed += system * A.padded_entries, pivots += system * A.n;
  double exponents = 0;
  int filled = 0, broken = 0, positive = 0, negative = 0, zero = 0, asymmetric = 0;
  RowSums sums{};
  deal_entries(
      team, A, starts,
      [&](int64 slot, Index row, int64 entry) {
        const Value a = packed[slot] = entry < 0 ? Value(0) : values[entry];
        if (entry < 0) return;
        sums.norm += modulus(widen(a));
        if (cols[entry] == row) sums.pivot = a;
        if (asymmetry_allowed >= 0) {
          sums.asymmetry += modulus(widen(a) - conjugate(widen(value_at(starts, cols, values, cols[entry], row))));
        }
      },
      [&](Index row, bool is_long, bool owns) {
        const auto [norm, asymmetry, pivot] = is_long ? warp_sum(sums) : sums;
        sums = {};
        if (!owns) return;
        const bool is_filled = norm > 0 && isfinite(norm);
        filled += is_filled, broken += !isfinite(norm), exponents += is_filled ? exponent_of(norm) : 0;
        positive += real_part(pivot) > 0, negative += real_part(pivot) < 0, zero += pivot == Value(0);
        asymmetric += asymmetry_allowed >= 0 && asymmetry > asymmetry_allowed * EPSILON * norm;
        pivots[row] = pivot == Value(0) ? Value(is_filled ? norm : 1) : pivot;
      });
  const auto of_rows = team.sum(Doubles<4>{double(filled), exponents, double(broken), double(asymmetric)});
  const auto of_pivots = team.sum(Doubles<3>{double(positive), double(negative), double(zero)});
  if (team.leads()) crew.report(found, 0, of_rows), crew.report(found, 4, of_pivots);
}
