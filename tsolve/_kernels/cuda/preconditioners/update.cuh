// target = base + side_factor side + factor A source, for a matrix of tiles.
//
// Traffic for each tile: its numbers and a four-byte column. For each row: up to three vector reads and one write.
#pragma once
#include "sweep.cuh"

template <class T>
T* in_global_memory(T* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// `base` and `side` may be null.
struct Vectors {
  const Scratch *source, *base, *side;
  Scratch* target;
};

// Some of a lane's tiles, whose loads are all in flight at once. Those past the end of the row are zeros.
template <int SIZE>
struct TileBatch {
  static constexpr int BYTES = SIZE * SIZE * sizeof(Scratch), DEPTH = BYTES <= 4 ? 5 : BYTES <= 8 ? 4 : BYTES <= 16 ? 2 : 1;
  int col[DEPTH];
  Scratch a[DEPTH][SIZE * SIZE];

  TileBatch(const int* cols, const Scratch* values, int at, int end, int lanes) {
#pragma unroll
    for (int d = 0; d < DEPTH; ++d, at += lanes) {
      col[d] = at < end ? cols[at] : -1;
#pragma unroll
      for (int k = 0; k < SIZE * SIZE; ++k) a[d][k] = at < end ? values[first_of_tile<SIZE>(at) + k * WARP] : Scratch(0);
    }
  }

  void add_products(const Scratch* x, Scratch (&sums)[SIZE]) const {
#pragma unroll
    for (int d = 0; d < DEPTH; ++d) {
#pragma unroll
      for (int j = 0; j < SIZE; ++j) {
        const Scratch x_j = col[d] >= 0 ? x[col[d] * SIZE + j] : Scratch(0);
#pragma unroll
        for (int i = 0; i < SIZE; ++i) sums[i] = multiply_add(a[d][i * SIZE + j], x_j, sums[i]);
      }
    }
  }
};

// A group of lanes shares a row of tiles. It gets enough lanes for about `each` tiles a lane, or more on a coarse level,
// where most threads would be idle.
inline int lane_bits_for(int threads, int rows, int64 tiles, int each, int bits) {
  while (bits < 5 && (int64(rows) << bits) * (int64(rows) << bits < threads / 2 ? 1 : each) < tiles) ++bits;
  return bits;
}

// Each batch is loaded while the one before gathers from the source, and the first before the barrier.
template <int SIZE>
void update(Team& team, const Sweep* sweep, int system, Vectors vectors) {
  using Batch = TileBatch<SIZE>;
  using Factor = decltype(real_part(Scratch()));
  const Update& own = in_global_memory(sweep)->update;
  const int *starts = in_global_memory(own.starts), *cols = in_global_memory(own.cols), rows = int(sweep->rows) / SIZE;
  const Scratch* values = in_global_memory(sweep->values_of<Scratch>(system));
  const Factor factor = own.factor, side_factor = own.side_factor;
  const int bits = lane_bits_for(team.threads(), rows, own.tiles, Batch::DEPTH + 1, SIZE - 1), lanes = 1 << bits;
  const int part = threadIdx.x & (lanes - 1), stride = team.threads() >> bits;
  const auto extent = [=](int row) {
    return row < rows ? Pair<int, int>{starts[row] + part, starts[row + 1]} : Pair<int, int>{};
  };

  int row = team.thread() >> bits;
  Pair<int, int> now = extent(row), next = extent(row + stride);
  Batch ahead(cols, values, now.first, now.second, lanes);
  Scratch sums[SIZE] = {};
  team.wait();
  while (__any_sync(ALL_LANES, row < rows)) {
    const Batch batch = ahead;
    now.first += Batch::DEPTH * lanes;
    const bool is_last = !__any_sync(ALL_LANES, now.first < now.second), finishes = is_last && row < rows && part < SIZE;
    if (is_last) now = next, next = extent(row + 2 * stride);
    const int i = row * SIZE + part;
    const Scratch base = finishes && vectors.base ? in_global_memory(vectors.base)[i] : Scratch(0);
    const Scratch side = finishes && vectors.side ? in_global_memory(vectors.side)[i] : Scratch(0);
    ahead = Batch(cols, values, now.first, now.second, lanes);
    batch.add_products(in_global_memory(vectors.source), sums);
    if (!is_last) continue;

    Scratch sum(0);
#pragma unroll
    for (int k = 0; k < SIZE; ++k) {
      const Scratch whole = warp_sum(sums[k], lanes);
      sum = part == k ? whole : sum, sums[k] = Scratch(0);
    }
    if (finishes) in_global_memory(vectors.target)[i] = base + (side_factor * side + factor * sum);
    row += stride;
  }
}
