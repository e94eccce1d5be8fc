// Sliced ELL, for even rows: a warp takes 32 neighbouring rows, one for each lane, and their k-th entries lie side
// by side, so every load is coalesced. A slice is padded with zeros to its longest row.
//
// If the pattern is made of dense BLOCK x BLOCK blocks, a row stores one column for each block. A column is stored as
// its offset from the block's first row, in the type Offset.
#pragma once
#include "team.cuh"

// In units of blocks. On a grid, most slices have the same offsets as the one before. Such a run reads those of its first
// slice, which then come from the cache and not from memory.
struct alignas(16) Slice {
  int64 start;
  int width, repeats;

  int64 first_offset() const { return start - int64(repeats) * width * WARP; }
};

// Several of a lane's blocks, whose loads are all in flight at once. Those past the end of the slice are zeros.
struct Batch {
  static constexpr int DEPTH = ((sizeof(Value) <= 8 ? 5 : 3) + BLOCK / 2) / BLOCK;
  Offset offset[DEPTH];
  Value value[DEPTH * BLOCK];

  Batch() = default;

  // Load the next of the `left` blocks, and move the pointers on.
  Batch(const Value*& values, const Offset*& offsets, int left) {
#pragma unroll
    for (int k = 0; k < DEPTH * BLOCK; ++k) {
      if (k % BLOCK == 0) offset[k / BLOCK] = k / BLOCK < left ? offsets[k / BLOCK * WARP] : 0;
      value[k] = k / BLOCK < left ? load_once(values + k * WARP) : Value(0);
    }
    values += DEPTH * BLOCK * WARP, offsets += DEPTH * WARP;
  }
};

struct SlicedEll {
  int64 n, entries;  // With the padding.
  const Slice* slices;
  const Offset* offsets;

  void select(const LaunchDescriptor&) {}
  int64 first_value(int64 system) const { return system * entries; }

  Index slice_count() const { return ((Index(n) - 1) >> 5) + 1; }
  static Index origin(Index row) { return row - row % BLOCK; }

  // For each row i, call finish(i, fetch(i), the sum of term(value, column) over its entries).
  template <class Term, class Fetch, class Finish>
  void reduce_rows(Team& team, const Value* values, Term term, Fetch fetch, Finish finish) const {
    constexpr int DEPTH = Batch::DEPTH;
    for (Index s = team.warp(); s < slice_count(); s += team.warps()) {
      const Slice slice = slices[s];
      const bool owns = s * WARP + lane() < Index(n);
      const Index row = owns ? s * WARP + lane() : Index(n) - 1;
      decltype(fetch(row)) fetched{};
      if (FETCH_EARLY<decltype(fetched)> && owns) fetched = fetch(row);

      decltype(term(Value(), row)) sum{};
      const Value* next_value = values + slice.start * BLOCK + lane();
      const Offset* next_offset = offsets + slice.first_offset() + lane();
      Batch ahead;  // Column blocks leave room for few warps, so each prefetches a batch to hide latency.
      if (COLUMN_BLOCK > 1) ahead = Batch(next_value, next_offset, slice.width);
      for (int left = slice.width; left > 0; left -= DEPTH) {
        const Batch batch = COLUMN_BLOCK > 1 ? ahead : Batch(next_value, next_offset, left);
        if (COLUMN_BLOCK > 1) ahead = Batch(next_value, next_offset, left - DEPTH);
#pragma unroll
        for (int k = 0; k < DEPTH * BLOCK; ++k) {
          sum = sum + term(batch.value[k], origin(row) + batch.offset[k / BLOCK] + k % BLOCK);
        }
      }
      if (owns) finish(row, FETCH_EARLY<decltype(fetched)> ? fetched : fetch(row), sum);
    }
  }

  // For each of this lane's rows, call put(slot, row, entry) on its slots, where entry is its place in CSR or -1 for
  // padding, and then finish(row). A lane beyond the last row has only padding.
  template <class Put, class Finish>
  void for_each_slot(const Team& team, const Index* starts, Put put, Finish finish) const {
    for (Index s = team.warp(); s < slice_count(); s += team.warps()) {
      const Slice slice = slices[s];
      const Index row = s * WARP + lane();
      const int64 begin = row < n ? starts[row] : 0, end = row < n ? starts[row + 1] : 0;
#pragma unroll 4
      for (int k = 0; k < slice.width * BLOCK; ++k) {
        put(slice.start * BLOCK + k * WARP + lane(), row, begin + k < end ? begin + k : -1);
      }
      if (row < n) finish(row);
    }
  }
};
