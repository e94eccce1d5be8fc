// The kernels that make multigrid's levels from matrices of dense blocks.
#include "block_products.cuh"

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
    const Value *entries = values + row.first_in(at), *factors = source + a.cols[at] * row.size;
    for (int k = 0; k < row.size; ++k) sum = multiply_add(entries[k], factors[k], sum);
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
    for (int j = 0; j < SIZE; ++j) {
      target[(i * SIZE + j) * WARP] = Scratch(of_cols[j] * (of_rows[i] * given[i * width + j]));
    }
  }
}

#define FOR_TILES_OF(SIZE)                                                                                        \
  FLAT_KERNEL multiply_by_tiles_##SIZE(Flat flat, Blocks a, Blocks b, Blocks c, const int* rows, int64 bits) {    \
    multiply_by_tiles<SIZE>(flat, a, b, c, rows, bits);                                                           \
  }                                                                                                               \
  FLAT_KERNEL tile_blocks_##SIZE(Flat flat, Blocks a, const int* rows, Scales left, Scales right, Tiles result) { \
    scale_tiles<SIZE>(flat, a, rows, left, right, result);                                                        \
  }

FOR_TILES_OF(1)
FOR_TILES_OF(2)
FOR_TILES_OF(3)
