// C = A B on a pattern that is known. Each number of C is summed in a fixed order, and no table of the multiplications
// is needed.
#pragma once
#include "blocks.cuh"

inline void prefetch(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

// Gustavson's algorithm, for many short rows of single numbers. A group of 2^lane_bits lanes makes a row of C in shared
// memory, with room for `longest` entries. It takes A's entries in turn, and its lanes share out B's row for each.
FLAT_KERNEL multiply_by_rows(Flat flat, Blocks a, Blocks b, Blocks c, int64 lane_bits, int64 longest) {
  alignas(16) extern __shared__ char memory[];
  const int lanes = 1 << lane_bits, own_lane = threadIdx.x & (lanes - 1), room = longest;
  Value* sums = reinterpret_cast<Value*>(memory) + (threadIdx.x >> lane_bits) * room;
  int* cols = reinterpret_cast<int*>(memory + (blockDim.x >> lane_bits) * room * sizeof(Value));
  cols += (threadIdx.x >> lane_bits) * room;

  const bool exists = flat.thread() >> lane_bits < a.rows;
  const int row = exists ? flat.thread() >> lane_bits : 0, end = exists ? a.starts[row + 1] : 0;
  const int first = c.starts[row], count = exists ? c.starts[row + 1] - first : 0;
  const Value *left = a.of(flat.system()), *right = b.of(flat.system());
  for (int k = own_lane; k < count; k += lanes) cols[k] = c.cols[first + k], sums[k] = Value(0);
  __syncwarp();
  for (int base = a.starts[row]; __any_sync(ALL_LANES, base < end); base += lanes) {
    Pair<int, int> extent{};  // Each lane finds one of the next rows of B.
    Value entry(0);
    if (base + own_lane < end) {
      const int middle = a.cols[base + own_lane];
      entry = left[base + own_lane], extent = {b.starts[middle], b.starts[middle + 1]};
      if (extent.first < extent.second) prefetch(b.cols + extent.first), prefetch(right + extent.first);
    }
    for (int step = 0; step < lanes && __any_sync(ALL_LANES, base + step < end); ++step) {
      const auto [b_begin, b_end] = from_lane(extent, step, lanes);
      const Value factor = from_lane(entry, step, lanes);
      for (int at = b_begin + own_lane; at < b_end; at += lanes) {
        const Value theirs = right[at];
        Value& sum = sums[first_not_below(cols, 0, count, b.cols[at])];
        sum = multiply_add(factor, theirs, sum);
      }
      __syncwarp();
    }
  }
  for (int k = own_lane; k < count; k += lanes) c.of(flat.system())[first + k] = sums[k];
}

// A group of 2^lane_bits lanes makes one tile of C, in registers. They share out its row of A, and look its column up in
// the rows of B. Many lookups find nothing, but a block's arithmetic outweighs them, and even a few rows fill the device.
template <int SIZE>
void multiply_by_tiles(Flat flat, Blocks a, Blocks b, Blocks c, const int* rows, int lane_bits) {
  const int lanes = 1 << lane_bits, own_lane = threadIdx.x & (lanes - 1);
  const int height = a.height, inner = a.width, width = b.width;
  const int64 group = flat.thread() >> lane_bits, tiles = c.count * (height / SIZE) * (width / SIZE);
  const Tile<SIZE> tile(min(group, tiles - 1), height, width);
  const Value *left = a.of(flat.system()) + tile.top * inner, *right = b.of(flat.system()) + tile.left;
  const int row = rows[tile.block], col = c.cols[tile.block], end = a.starts[row + 1];
  Value sums[SIZE][SIZE] = {};
  for (int at = a.starts[row] + own_lane; at < end; at += lanes) {
    const int middle = a.cols[at], last = b.starts[middle + 1];
    const int theirs = first_not_below(b.cols, b.starts[middle], last, col);
    if (theirs == last || b.cols[theirs] != col) continue;
    const Value *of_a = left + int64(at) * height * inner, *of_b = right + int64(theirs) * inner * width;
    for (int k = 0; k < inner; ++k) {
#pragma unroll
      for (int i = 0; i < SIZE; ++i) {
#pragma unroll
        for (int j = 0; j < SIZE; ++j) sums[i][j] = multiply_add(of_a[i * inner + k], of_b[k * width + j], sums[i][j]);
      }
    }
  }
  Value* result = c.of(flat.system()) + (int64(tile.block) * height + tile.top) * width + tile.left;
#pragma unroll
  for (int i = 0; i < SIZE; ++i) {
#pragma unroll
    for (int j = 0; j < SIZE; ++j) {
      const Value sum = warp_sum(sums[i][j], lanes);
      if (own_lane == 0 && group < tiles) result[i * width + j] = sum;
    }
  }
}
