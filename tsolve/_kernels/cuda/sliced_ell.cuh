// Sliced ELL: a warp takes 32 neighbouring rows, one for each lane, and their k-th entries lie side by side, so
// every load is coalesced. A slice is padded with zeros to its longest row. A row that would force much padding
// is left out, and gets a slice of its own after the others, with its entries dealt out over the lanes.
//
// A column is stored as its offset from the row, in the type OFFSET.
#pragma once
#include "team.cuh"

using Offset = OFFSET;

struct alignas(16) Slice {
  int64 start;
  int width;
  unsigned owners;  // The lanes that end up with a row's sum.
};

struct SlicedEll {
  int64 n;
  int64 slice_count;
  int64 padded_entries;
  const Slice* slices;
  const Index* long_rows;
  const Offset* offsets;

  Index shared_slices() const { return ((Index(n) - 1) >> 5) + 1; }

  // The row that a lane works on. Lanes past the end repeat the last row, on padding.
  Index row_of(Index slice, int lane) const {
    return slice < shared_slices() ? min(slice * WARP + lane, Index(n) - 1) : long_rows[slice - shared_slices()];
  }

  // For each row i, call finish(i, fetch(i), the sum of term(value, i, column) over its entries). The fetch goes
  // out before the entries are read, and several entries at a time, to keep enough loads in flight.
  template <class Term, class Fetch, class Finish>
  void sweep(const Team& team, const Value* values, Term term, Fetch fetch, Finish finish) const {
    constexpr int DEPTH = sizeof(Value) <= 8 ? 5 : 3;
    const int lane = threadIdx.x % WARP, warps = team.threads() / WARP;
    for (Index s = team.thread() / WARP; s < Index(slice_count); s += warps) {
      const Slice slice = slices[s];
      const Index row = row_of(s, lane);
      const bool owns = slice.owners >> lane & 1;
      decltype(fetch(row)) fetched{};
      if (owns) fetched = fetch(row);

      decltype(term(Value(), row, row)) sum{};
      const Value* next_value = values + slice.start + lane;
      const Offset* next_offset = offsets + slice.start + lane;
      for (int left = slice.width; left > 0; left -= DEPTH, next_value += DEPTH * WARP, next_offset += DEPTH * WARP) {
        Offset offset[DEPTH];
        Value value[DEPTH];
#pragma unroll
        for (int k = 0; k < DEPTH; ++k) {
          offset[k] = k < left ? load_once(next_offset + k * WARP) : Offset(0);
          value[k] = k < left ? load_once(next_value + k * WARP) : Value(0);
        }
#pragma unroll
        for (int k = 0; k < DEPTH; ++k) sum = sum + term(value[k], row, row + offset[k]);
      }
      if (s >= shared_slices()) sum = warp_sum(sum);
      if (owns) finish(row, fetched, sum);
    }
  }

  // For each row i, call finish(i, fetch(i), (A x)[i]).
  template <class Fetch, class Finish>
  void multiply(const Team& team, const Value* values, const Value* x, Fetch fetch, Finish finish) const {
    sweep(team, values, [=](Value a, Index, Index col) { return a * x[col]; }, fetch, finish);
  }
};

struct Nothing {};
