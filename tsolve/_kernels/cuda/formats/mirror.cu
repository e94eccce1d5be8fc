// Scatter the values that differ from the last ones. Where none does, that is two streaming reads and no write.
#include "flat.cuh"

FLAT_KERNEL scatter_changes(Flat flat, int64 count, Stored* __restrict__ last, const Index* __restrict__ places,
                            Stored* __restrict__ target, const Stored* __restrict__ values) {
  const int64 first = flat.thread() * COLUMN_BLOCK;
  if (first >= count) return;
  const auto now = load_together(values + first), before = load_together(last + first);
#pragma unroll
  for (int j = 0; j < COLUMN_BLOCK; ++j) {
    if (!(Value(now.at[j]) == Value(before.at[j]))) last[first + j] = target[places[first + j]] = now.at[j];
  }
}
