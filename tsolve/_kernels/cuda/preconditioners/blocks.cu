// Matrices of dense blocks, from which multigrid makes its levels. Each block is in row-major order.
#include "flat.cuh"
#include "tiles.cuh"

struct Blocks {
  int64 rows, count, height, width;
  const int *starts, *cols;
  const Value* values;

  const Value* of(int64 system) const { return values + system * count * height * width; }
};

// Row i of numbers, in a matrix of square blocks. A group of 2^lane_bits lanes shares out its blocks. A group beyond the
// last row repeats that one, so that all lanes of a warp take part in its sums.
struct RowOfNumbers {
  int lanes, size, n, i, node, within, begin, end;
  bool exists;

  RowOfNumbers(Flat flat, const Blocks& a, int lane_bits) : lanes(1 << lane_bits), size(a.height), n(a.rows * size) {
    exists = flat.thread() >> lane_bits < n, i = exists ? flat.thread() >> lane_bits : n - 1;
    node = i / size, within = i - node * size;
    begin = a.starts[node] + (threadIdx.x & (lanes - 1)), end = a.starts[node + 1];
  }

  bool leads() const { return exists && (threadIdx.x & (lanes - 1)) == 0; }
  int64 first_in(int block) const { return (int64(block) * size + within) * size; }
};

FLAT_KERNEL blocks_times(Flat flat, Blocks a, int64 lane_bits, int64 length, const Value* __restrict__ x,
                         Value* __restrict__ y) {
  const RowOfNumbers row(flat, a, lane_bits);
  const Value *values = a.of(flat.system()), *source = x + flat.system() * length;
  Value sum(0);
  for (int at = row.begin; at < row.end; at += row.lanes) {
    for (int k = 0; k < row.size; ++k) sum = multiply_add(values[row.first_in(at) + k], source[a.cols[at] * row.size + k], sum);
  }
  sum = warp_sum(sum, row.lanes);
  if (row.leads()) y[flat.system() * row.n + row.i] = sum;
}

// The next three are as in _kernels/blocks.py. `places` is null if nothing is lumped, and `step` if it is not wanted.
struct Columns {
  const Value* diagonal;
  int64 length, shift;
};

struct Lumping {
  const int* places;
  int64 entries;
  const Value* vector;
};

struct Relaxation {
  double *roots, *scales;
  Value* step;
};

FLAT_KERNEL relaxation(Flat flat, Blocks a, int64 lane_bits, Columns columns, double damping, Lumping lumping,
                       Relaxation result) {
  const RowOfNumbers row(flat, a, lane_bits);
  const Value *values = a.of(flat.system()), *diagonal = columns.diagonal + flat.system() * columns.length;
  const Value* vector = lumping.vector + flat.system() * columns.length;
  const auto unit_scale = [=](int j) { return diagonal[j] == Value(0) ? 1.0 : rsqrt(modulus(diagonal[j])); };
  const int node = row.node + columns.shift, own = node * row.size + row.within;
  Pair<Doubles<2>, Value> sums{};  // The scaled moduli of all entries and of those kept off the diagonal, and what is lost.
  for (int at = row.begin; at < row.end; at += row.lanes) {
    const int col = a.cols[at];
    double part = 0;
    for (int k = 0; k < row.size; ++k) part += modulus(values[row.first_in(at) + k]) * unit_scale(col * row.size + k);
    sums.first.at[0] += part;
    if (!lumping.places || col == node) continue;
    if (lumping.places[at] >= 0) sums.first.at[1] += part;
    else sums.second = multiply_add(values[at], vector[col], sums.second);
  }
  sums = warp_sum(sums, row.lanes);
  double d = sums.first.at[0] / unit_scale(own);
  if (row.leads()) {
    result.roots[flat.system() * row.n + row.i] = sqrt(d);
    result.scales[flat.system() * row.n + row.i] = d > 0 ? rsqrt(d) : 0;
  }
  if (!result.step || !row.exists) return;

  Value lost(0);
  if (lumping.places) {
    lost = sums.second / vector[own], lost = is_finite(lost) ? lost : Value(0);
    d = sums.first.at[1] / unit_scale(own) + modulus(diagonal[own] + lost);
  }
  const double weight = d > 0 ? damping / d : 0;
  Value* step = result.step + flat.system() * lumping.entries * row.size * row.size;
  for (int at = row.begin; at < row.end; at += row.lanes) {
    const int place = lumping.places ? lumping.places[at] : at;
    for (int k = 0; place >= 0 && k < row.size; ++k) {
      const Value entry = values[row.first_in(at) + k];
      const bool is_pivot = k == row.within && a.cols[at] == node;
      step[row.first_in(place) + k] = is_pivot ? Value(1) - weight * (entry + lost) : -weight * entry;
    }
  }
}

inline void prefetch(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

// Gustavson's algorithm. A group of 2^lane_bits lanes makes SIZE rows of numbers of C = A B, in shared memory. It takes
// A's blocks in turn, and its lanes share out the columns of numbers in B's row. So the sums are in a fixed order, and no
// table of the multiplications is needed. A row with more blocks than `window` is made a part at a time.
template <int SIZE>
void multiply_rows(Flat flat, Blocks a, Blocks b, Blocks c, int lane_bits, int window) {
  alignas(16) extern __shared__ char memory[];
  const int lanes = 1 << lane_bits, own_lane = threadIdx.x & (lanes - 1), group = threadIdx.x >> lane_bits;
  const int height = a.height, inner = a.width, width = b.width, area = SIZE * width, down = height / SIZE;
  Value* sums = reinterpret_cast<Value*>(memory) + group * window * area;
  int* cols = reinterpret_cast<int*>(memory + (blockDim.x >> lane_bits) * window * area * sizeof(Value)) + group * window;

  const bool exists = flat.thread() >> lane_bits < a.rows * down;
  const int part = exists ? flat.thread() >> lane_bits : 0, row = part / down, top = part % down * SIZE;
  const int a_begin = a.starts[row], a_end = exists ? a.starts[row + 1] : 0, c_end = exists ? c.starts[row + 1] : 0;
  const Value *left = a.of(flat.system()) + top * inner, *right = b.of(flat.system());
  Value* result = const_cast<Value*>(c.of(flat.system())) + top * width;
  const int first_block = own_lane / width, first_column = own_lane % width;
  const int more_blocks = lanes / width, more_columns = lanes % width;

  for (int first = c.starts[row]; __any_sync(ALL_LANES, first < c_end); first += window) {
    const int count = max(0, min(window, c_end - first)), end = count ? a_end : 0;
    for (int k = own_lane; k < count; k += lanes) cols[k] = c.cols[first + k];
    for (int k = own_lane; k < count * area; k += lanes) sums[k] = Value(0);
    __syncwarp();
    for (int base = a_begin; __any_sync(ALL_LANES, base < end); base += lanes) {
      Pair<int, int> mine{};  // Each lane finds one of the next rows of B.
      if (base + own_lane < end) {
        const int middle = a.cols[base + own_lane];
        mine = {b.starts[middle], b.starts[middle + 1]};
        if (mine.first < mine.second) prefetch(b.cols + mine.first), prefetch(right + int64(mine.first) * inner * width);
      }
      for (int step = 0; step < lanes && __any_sync(ALL_LANES, base + step < end); ++step) {
        const auto [b_begin, b_end] = from_lane(mine, step, lanes);
        const Value* of_a = left + int64(base + step) * height * inner;
        for (int at = b_begin + first_block, j = first_column; at < b_end;) {
          const Value* of_b = right + int64(at) * inner * width + j;
          const int col = b.cols[at];
          Value terms[SIZE] = {};
#pragma unroll SIZE
          for (int k = 0; k < inner; ++k) {
#pragma unroll
            for (int i = 0; i < SIZE; ++i) terms[i] = multiply_add(of_a[i * inner + k], of_b[k * width], terms[i]);
          }
          if (const int place = first_not_below(cols, 0, count, col); place < count && cols[place] == col) {
#pragma unroll
            for (int i = 0; i < SIZE; ++i) sums[place * area + i * width + j] = sums[place * area + i * width + j] + terms[i];
          }
          at += more_blocks, j += more_columns;
          if (j >= width) ++at, j -= width;
        }
        __syncwarp();
      }
    }
    for (int k = own_lane; k < count * area; k += lanes) {
      const int block = unsigned(k) / area;
      result[int64(first + block) * height * width + (k - block * area)] = sums[k];
    }
    __syncwarp();
  }
}

// Which tile of which block a number stands for, if each block's tiles are counted by rows.
template <int SIZE>
struct Tile {
  int block, top, left;

  Tile(unsigned number, int height, int width) {
    const unsigned across = width / SIZE, each = height / SIZE * across, within = number % each;
    block = number / each, top = within / across * SIZE, left = within % across * SIZE;
  }
};

struct Scales {
  const double* values;
  int64 length;
};

struct Tiles {
  Scratch* values;
  int64 numbers;
};

// A thread scales one tile, and puts it where tiles.cuh says.
template <int SIZE>
void scale_tiles(Flat flat, Blocks a, const int* rows, Scales left, Scales right, Tiles result) {
  const int height = a.height, width = a.width, down = height / SIZE, across = width / SIZE;
  if (flat.thread() >= a.count * down * across) return;
  const Tile<SIZE> tile(flat.thread(), height, width);
  const int row = rows[tile.block], begin = a.starts[row], length = a.starts[row + 1] - begin;
  const int place = (begin * down + tile.top / SIZE * length + tile.block - begin) * across + tile.left / SIZE;
  const Value* given = a.of(flat.system()) + (int64(tile.block) * height + tile.top) * width + tile.left;
  const double* of_rows = left.values + flat.system() * left.length + row * height + tile.top;
  const double* of_cols = right.values + flat.system() * right.length + a.cols[tile.block] * width + tile.left;
  Scratch* target = result.values + flat.system() * result.numbers + first_of_tile<SIZE>(place);
#pragma unroll
  for (int i = 0; i < SIZE; ++i) {
#pragma unroll
    for (int j = 0; j < SIZE; ++j) target[(i * SIZE + j) * WARP] = Scratch(of_cols[j] * (of_rows[i] * given[i * width + j]));
  }
}

#define FOR_TILES_OF(SIZE)                                                                                        \
  FLAT_KERNEL multiply_blocks_##SIZE(Flat flat, Blocks a, Blocks b, Blocks c, int64 lane_bits, int64 window) {    \
    multiply_rows<SIZE>(flat, a, b, c, lane_bits, window);                                                        \
  }                                                                                                               \
  FLAT_KERNEL tile_blocks_##SIZE(Flat flat, Blocks a, const int* rows, Scales left, Scales right, Tiles result) { \
    scale_tiles<SIZE>(flat, a, rows, left, right, result);                                                        \
  }

FOR_TILES_OF(1)
FOR_TILES_OF(2)
FOR_TILES_OF(3)
