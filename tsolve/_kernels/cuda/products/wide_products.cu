// Products with many columns, whose time is that of gathering a dense row for each entry from the caches.
//
// A group of lanes reads its entries one for each lane, a round ahead, and passes them around. So it waits only for the
// gathers, and has eight of them in flight.
#include "wide_products.cuh"

struct Entry {
  Index col;
  Value a[BLOCK];
};

// A span's entries times one column block of x. `visit(first, rows)` is shown the DEPTH rows of x
// that belong to the entries from `first` on.
template <bool CONJUGATE, class Visit>
void multiply_strip(const BalancedCsr& A, const Span& span, const Operands& given, int columns, int column, Visit visit) {
  const int own = threadIdx.x % GROUP;
  const Gather<size_t> x(given.x, columns, column);
  const auto entry = [&](int at) {
    Entry found{};
    if (at >= span.length) return found;
    found.col = span.column(A, at);
    for (int i = 0; i < BLOCK; ++i) found.a[i] = given.value(span.begin + i * span.length + at);
    return found;
  };

  Values sums[BLOCK] = {};
  Entry next = entry(own);
  for (int first = 0; __any_sync(ALL_LANES, first < span.length); first += DEPTH) {
    if (first % GROUP == 0) {
      __syncwarp();
      Board<Index>::post(0, next.col);
      for (int i = 0; i < BLOCK; ++i) Board<Value>::post(i, CONJUGATE ? conjugate(next.a[i]) : next.a[i]);
      __syncwarp();
      next = entry(first + GROUP + own);
    }
    const auto cols = Board<Index>::read(0, first, GROUP);
    Each<Stored> x_rows[DEPTH];
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) x_rows[k] = first + k < span.length ? x[cols.at[k]] : Each<Stored>{};
#pragma unroll
    for (int i = 0; i < BLOCK; ++i) {
      const auto a = Board<Value>::read(i, first, GROUP);
      for (int k = 0; k < DEPTH; ++k) sums[i] = sums[i] + a.at[k] * cast<Value>(x_rows[k]);
    }
    visit(first, x_rows);
  }
#pragma unroll
  for (int i = 0; i < BLOCK; ++i) {
    if (span.is_live && column < columns) span.put(given, columns, i, column, sums[i]);
  }
}

FLAT_KERNEL times_many_columns(Flat flat, BalancedCsr A, Shape shape, Operands given) {
  const Strip strip(flat, shape);
  given.select(strip.system, A, shape);
  const Span span(A, shape, flat.thread() / GROUP);
  multiply_strip<false>(A, span, given, shape.columns, strip.column, [](int, Each<Stored>*) {});
}

// Both gradients of a product, on its transposed pattern, where x is the incoming gradient. The one for its dense
// operand is conj(A) x, and the one for its values takes the dot product of the same rows of x with a row of that
// operand. So they share their gathers. BLOCK must be 1.
FLAT_KERNEL both_gradients(Flat flat, BalancedCsr A, Shape shape, GradientOperands given) {
  given.select(flat.system(), A, shape);
  const int columns = shape.columns, own = threadIdx.x % GROUP;
  const Span span(A, shape, flat.thread() / GROUP);
  const Stored* u = given.forward_x + int64(span.row) * columns;
  for (int strip = 0; strip < columns; strip += GROUP * COLUMN_BLOCK) {
    const int column = strip + own * COLUMN_BLOCK;
    const Values u_row = column < columns ? cast<Value>(load_together(u + column)) : Values{};
    multiply_strip<true>(A, span, given, columns, column, [&](int first, Each<Stored>* x_rows) {
      Value dots[DEPTH];
#pragma unroll
      for (int k = 0; k < DEPTH; ++k) dots[k] = add_dot(Value(0), u_row, x_rows[k]);
      const Value dot = warp_sum(sum_for_each_lane(dots), GROUP, DEPTH);
      if (own >= DEPTH || first + own >= span.length) return;
      given.add_to_gradient(given.place(span.begin + first + own), column, dot);
    });
  }
}

struct Factors {
  const Stored *u, *v;
  Stored* result;
};

// u v^H at the entries, in row-major order. A group has DEPTH lanes, and BLOCK must be 1.
FLAT_KERNEL sample_rows(Flat flat, BalancedCsr A, Shape shape, Factors given) {
  const int columns = shape.columns, own = threadIdx.x % DEPTH;
  const Span span(A, shape, flat.thread() / DEPTH);
  const Stored* u = given.u + (flat.system() * shape.height + span.row) * columns;
  const Stored* v = given.v + flat.system() * shape.width * columns;
  const auto column_at = [&](int at) { return at < span.length ? span.column(A, at) : 0; };

  Index next = column_at(own);
  for (int first = 0; __any_sync(ALL_LANES, first < span.length); first += DEPTH) {
    const Stored* v_rows[DEPTH];
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) v_rows[k] = v + int64(from_lane(next, k, DEPTH)) * columns;
    next = column_at(first + DEPTH + own);

    Value sums[DEPTH] = {};
    Each<Stored> v_row[DEPTH] = {};
#pragma unroll 1
    for (int column = own * COLUMN_BLOCK; column < (first < span.length ? columns : 0);
         column += DEPTH * COLUMN_BLOCK) {
      const Values u_row = cast<Value>(load_together(u + column));
#pragma unroll
      for (int k = 0; k < DEPTH; ++k) {
        if (first + k < span.length) v_row[k] = load_together(v_rows[k] + column);
      }
#pragma unroll
      for (int k = 0; k < DEPTH; ++k) {
        for (int j = 0; j < COLUMN_BLOCK; ++j) sums[k] = sums[k] + u_row.at[j] * conjugate(Value(v_row[k].at[j]));
      }
    }
    const Value sum = sum_for_each_lane(sums);
    if (first + own < span.length) given.result[flat.system() * A.entries + span.begin + first + own] = Stored(sum);
  }
}
