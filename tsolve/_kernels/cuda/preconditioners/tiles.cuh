// A sweep's matrix is CSR whose entries are square tiles. The tiles are stored in groups of 32, with their k-th numbers
// side by side, so lanes that take neighbouring tiles make coalesced loads. With tiles of 1 that is plain CSR.
#pragma once
#include "warp.cuh"

using Scratch = SCRATCH;

// The tile's further numbers follow in row-major order, at distances of WARP.
template <int SIZE>
int64 first_of_tile(int tile) {
  return SIZE == 1 ? tile : int64(tile & -WARP) * (SIZE * SIZE) + (tile & (WARP - 1));
}

// The first place from `at` to `end` whose column is not below this one.
inline int first_not_below(const int* cols, int at, int end, int col) {
  while (at < end) {
    const int middle = at + (end - at) / 2;
    if (cols[middle] < col) at = middle + 1;
    else end = middle;
  }
  return at;
}
