// Sparse times a vector or a few columns.
//
// Traffic: each value with its column, and for each row a pointer, a row of x and one of y.
#include "products.cuh"

// For uneven rows: a warp for each tile.
__forceinline__ void times_by_tiles(Flat flat, const BalancedCsr& A, const Shape& shape, Operands given,
                                    const Stored* bias = nullptr) {
  given.select(flat.system(), A, shape);
  const int64 t = flat.thread() / WARP;
  if (t >= A.first_tiles[A.members]) return;
  const Tile tile = A.tiles[t];
  const Value sum = A.row_sums<sizeof(Value) <= 8 ? 4 : 2>(
      tile, [&](Index at) { return given.value(at); }, [&](Value a, Index, Index col) { return a * Value(given.x[col]); });
  if (lane() < tile.extent) given.y[tile.row + lane()] = Stored(bias ? sum + Value(bias[tile.row + lane()]) : sum);
  if (tile.is_piece() && lane() == 0) given.of_piece[tile.piece()] = sum;
}

// A group has 2^lane_bits lanes. Neighbours among them take the column blocks, of which there are at most
// 2^across_bits, and the rest of the group shares out the entries.
template <int DEPTH>
__forceinline__ void times_by_rows(Flat flat, const BalancedCsr& A, const Shape& shape, Operands given, int columns,
                                   int across_bits, const Stored* bias = nullptr) {
  given.select(flat.system(), A, shape);
  const int lanes = 1 << shape.lane_bits, across = 1 << across_bits, parts = lanes >> across_bits;
  const int part = (threadIdx.x & (lanes - 1)) >> across_bits, column = (threadIdx.x & (across - 1)) * COLUMN_BLOCK;
  const Span span(A, shape, flat.thread() >> shape.lane_bits);
  const int length = column < columns ? span.length : 0;

  Values sums[BLOCK] = {};
  for (int at = part; at < length; at += DEPTH * parts) {
    Index col[DEPTH];
    Value a[DEPTH][BLOCK];
    Each<Stored> x_row[DEPTH];
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) {
      const bool exists = at + k * parts < length;
      col[k] = exists ? span.column(A, at + k * parts) : 0;
      for (int i = 0; i < BLOCK; ++i) a[k][i] = exists ? given.value(span.begin + i * length + at + k * parts) : Value(0);
    }
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) {
      x_row[k] = at + k * parts < length ? load_together(given.x + int64(col[k]) * columns + column) : Each<Stored>{};
    }
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) {
      for (int i = 0; i < BLOCK; ++i) sums[i] = sums[i] + a[k][i] * cast<Value>(x_row[k]);
    }
  }
#pragma unroll
  for (int i = 0; i < BLOCK; ++i) {
    Values sum = warp_sum(sums[i], lanes, across);
    if (span.is_live && part == 0 && column < columns) {
      if (bias) sum.at[0] = sum.at[0] + Value(bias[span.row + i]);
      span.put(given, columns, i, column, sum);
    }
  }
}

constexpr int VECTOR_DEPTH = BLOCK == 1 && sizeof(Value) <= 8 ? 5 : 2;

FLAT_KERNEL times_vector(Flat flat, BalancedCsr A, Shape shape, Operands given) {
  times_by_rows<VECTOR_DEPTH>(flat, A, shape, given, 1, 0);
}

FLAT_KERNEL times_vector_by_tiles(Flat flat, BalancedCsr A, Shape shape, Operands given) {
  times_by_tiles(flat, A, shape, given);
}

// For a matrix with no row in pieces.
struct BiasedOperands : Operands {
  const Stored* bias;
};

FLAT_KERNEL times_vector_by_tiles_plus_bias(Flat flat, BalancedCsr A, Shape shape, BiasedOperands given) {
  times_by_tiles(flat, A, shape, given, given.bias);
}

FLAT_KERNEL times_vector_plus_bias(Flat flat, BalancedCsr A, Shape shape, BiasedOperands given) {
  times_by_rows<VECTOR_DEPTH>(flat, A, shape, given, 1, 0, given.bias);
}

FLAT_KERNEL times_few_columns(Flat flat, BalancedCsr A, Shape shape, Operands given) {
  times_by_rows<BLOCK == 1 ? 4 : 2>(flat, A, shape, given, shape.columns, shape.across_bits);
}

// A warp for each column of each row that was split.
FLAT_KERNEL join_pieces(Flat flat, BalancedCsr A, Shape shape, Operands given) {
  given.select(flat.system(), A, shape);
  const int64 warp = flat.thread() / WARP, s = warp / shape.columns, column = warp % shape.columns;
  if (s >= A.first_splits[A.members]) return;
  const Split split = A.splits[s];
  const Value sum = A.sum_of_pieces(split, [&](Index piece) { return given.of_piece[piece * shape.columns + column]; });
  if (lane() == 0) given.y[split.row * shape.columns + column] = Stored(sum);
}
