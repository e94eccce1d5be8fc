// Products with many columns, for a matrix whose neighbouring rows have many of their columns in common, as on a mesh.
//
// A group of lanes takes BLOCK rows at once. It goes through the union of their columns, and so gathers a row of x once
// for all that need it. A row's entries are still added up in their order.
#include "wide_products.cuh"

static_assert(BLOCK == 4);

// A column of the union, and where it is in each of the rows.
struct alignas(2 * sizeof(Index)) Column {
  static constexpr unsigned NOWHERE = 0xff;
  Index col = 0;
  unsigned bytes = ~0u;

  unsigned position(int i) const { return bytes >> 8 * i & 0xff; }
  void set_position(int i, unsigned position) { bytes = bytes & ~(0xffu << 8 * i) | position << 8 * i; }
};

struct Unions {
  int64 height;
  const Index *row_starts, *starts;
  Column* columns;
};

// A thread merges one group's rows. It counts their columns if there is no room for them yet.
FLAT_KERNEL merge_rows(Flat flat, Unions unions, const Index* cols, Index* counts) {
  const int64 group = flat.thread();
  if (group * BLOCK >= unions.height) return;
  Index bounds[BLOCK + 1], next[BLOCK], count = 0;
  for (int i = 0; i <= BLOCK; ++i) bounds[i] = unions.row_starts[min(group * BLOCK + i, unions.height)];
  for (int i = 0; i < BLOCK; ++i) next[i] = bounds[i];
  for (;; ++count) {
    Column least{-1};
    for (int i = 0; i < BLOCK; ++i) {
      if (next[i] < bounds[i + 1] && (least.col < 0 || cols[next[i]] < least.col)) least.col = cols[next[i]];
    }
    if (least.col < 0) break;
    for (int i = 0; i < BLOCK; ++i) {
      if (next[i] < bounds[i + 1] && cols[next[i]] == least.col) least.set_position(i, next[i]++ - bounds[i]);
    }
    if (!counts) unions.columns[unions.starts[group] + count] = least;
  }
  if (counts) counts[group] = count;
}

// One group's rows times a bundle of x's columns. With GRADIENTS, this is both_gradients of wide_products.cu.
template <bool GRADIENTS>
void multiply_merged(const Unions& unions, int64 group, const GradientOperands& given, int columns, int column) {
  const int own = threadIdx.x % GROUP, rows = max(int64(0), min(int64(BLOCK), unions.height - group * BLOCK));
  const Index begin = rows ? unions.starts[group] : 0, length = rows ? unions.starts[group + 1] - begin : 0;
  const auto column_at = [&](int at) { return at < length ? unions.columns[begin + at] : Column{}; };
  const int64 corner = group * BLOCK * columns + column;
  const Stored* x = given.x + min(column, columns - BUNDLE);

  const Stored* forward_x = given.forward_x + corner;
  Values sums[BLOCK] = {}, u[BLOCK] = {};
  Index row_starts[BLOCK] = {};
#pragma unroll
  for (int i = 0; i < BLOCK; ++i) {
    if (i < rows) row_starts[i] = unions.row_starts[group * BLOCK + i];
    if (GRADIENTS && i < rows && column < columns) u[i] = cast<Value>(load_together(forward_x + i * columns));
  }
  Column next = column_at(own);
  for (int first = 0; __any_sync(ALL_LANES, first < length); first += GROUP) {
    const Column mine = next;
    next = column_at(first + GROUP + own);
    Index place[BLOCK];
    Value a[BLOCK], dots[BLOCK];
    unsigned has[BLOCK];  // A bit for each of the group's next columns.
#pragma unroll
    for (int i = 0; i < BLOCK; ++i) {
      place[i] = mine.position(i) == Column::NOWHERE ? -1 : given.place(row_starts[i] + mine.position(i));
      has[i] = __ballot_sync(ALL_LANES, mine.position(i) != Column::NOWHERE) >> (lane() & -GROUP);
    }
    for (int i = 0; i < BLOCK; ++i) a[i] = place[i] < 0 ? Value(0) : Value(given.values[place[i]]);
    __syncwarp();
    Board<Index>::post(0, mine.col);
    __syncwarp();

#pragma unroll 1
    for (int at = 0; at < GROUP && __any_sync(ALL_LANES, first + at < length); at += DEPTH) {
      const auto cols = Board<Index>::read(0, at, GROUP);
      Each<Stored> x_rows[DEPTH];
#pragma unroll
      for (int k = 0; k < DEPTH; ++k) x_rows[k] = load_together(x + int64(cols.at[k]) * columns);
      if (at == 0) {  // Only now, so that the values and the first rows of x travel together.
        for (int i = 0; i < BLOCK; ++i) Board<Value>::post(i, GRADIENTS ? conjugate(a[i]) : a[i]);
        __syncwarp();
      }
#pragma unroll
      for (int i = 0; i < BLOCK; ++i) {
        const auto factors = Board<Value>::read(i, at, GROUP);
#pragma unroll
        for (int k = 0; k < DEPTH; ++k) {  // A zero in place of an entry would spread an Inf in x.
          if (has[i] >> k & 1) sums[i] = sums[i] + factors.at[k] * cast<Value>(x_rows[k]);
        }
        has[i] >>= DEPTH;
        if constexpr (GRADIENTS) {
          const Value dot = dots_over_group(x_rows, u[i], column < columns);
          if (own >= at) dots[i] = dot;
        }
      }
    }
    for (int i = 0; GRADIENTS && i < BLOCK; ++i) {
      if (place[i] >= 0) given.add_to_gradient(place[i], column, dots[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < BLOCK; ++i) {
    if (i < rows && column < columns) store_together(given.y + corner + i * columns, cast<Stored>(sums[i]));
  }
}

FLAT_KERNEL times_many_columns(Flat flat, BalancedCsr A, Shape shape, Unions unions, Operands given) {
  const Strip strip(flat, shape);
  given.select(strip.system, A, shape);
  multiply_merged<false>(unions, flat.thread() / GROUP, {given}, shape.columns, strip.column);
}

FLAT_KERNEL both_gradients(Flat flat, BalancedCsr A, Shape shape, Unions unions, GradientOperands given) {
  given.select(flat.system(), A, shape);
  for (int strip = 0; strip < shape.columns; strip += GROUP * BUNDLE) {
    multiply_merged<true>(unions, flat.thread() / GROUP, given, shape.columns, strip + threadIdx.x % GROUP * BUNDLE);
  }
}
