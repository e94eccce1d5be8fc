// Products with many columns, whose time is that of gathering a dense row for each entry from the caches.
//
// A group of lanes reads its entries one for each lane, a round ahead, and passes them around. So it waits only for the
// gathers, and has eight of them in flight.
#include "products.cuh"

constexpr int DEPTH = 8;

// One T from each lane of a warp, for all to read. That takes a quarter of the L1 cache's time that shuffles would.
template <class T>
struct Board {
  static T* all() {
    alignas(16) __shared__ T slots[BLOCK][FLAT_THREADS];
    return slots[0];
  }

  static void post(int line, T mine) { all()[line * FLAT_THREADS + threadIdx.x] = mine; }

  // From DEPTH lanes of this one's group, starting at `first` modulo the group.
  static Each<T, DEPTH> read(int line, int first, int group) {
    constexpr int PACK = 16 / sizeof(T);
    const T* at = all() + line * FLAT_THREADS + (threadIdx.x & -group) + first % group;
    Each<T, DEPTH> found;
#pragma unroll
    for (int k = 0; k < DEPTH; k += PACK) {
      const auto pack = load_together<PACK>(at + k);
      for (int j = 0; j < PACK; ++j) found.at[k + j] = pack.at[j];
    }
    return found;
  }
};

struct Entry {
  Index col;
  Value a[BLOCK];
};

// A span's entries times one bundle of x's columns. `visit(first, rows)` is shown the DEPTH rows of x
// that belong to the entries from `first` on.
template <bool CONJUGATE, class Visit>
void multiply_strip(const BalancedCsr& A, const Span& span, const Operands& given, int columns, int column, Visit visit) {
  const int own = threadIdx.x % GROUP;
  const Stored* x = given.x + min(column, columns - BUNDLE);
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
    for (int k = 0; k < DEPTH; ++k) {
      x_rows[k] = first + k < span.length ? load_together(x + int64(cols.at[k]) * columns) : Each<Stored>{};
    }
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

// The columns are cut into strips of a bundle for each lane. A strip counts as a system of its own, so the strips run
// one after another, and one strip of x may fit in a cache where all of x would not.
FLAT_KERNEL times_many_columns(Flat flat, BalancedCsr A, Shape shape, Operands given) {
  const int columns = shape.columns, strips = (columns - 1) / (GROUP * BUNDLE) + 1;
  const int column = (unsigned(flat.system()) % strips * GROUP + threadIdx.x % GROUP) * BUNDLE;
  given.select(unsigned(flat.system()) / strips, A, shape);
  multiply_strip<false>(A, Span(A, shape, flat.thread() / GROUP), given, columns, column, [](int, Each<Stored>*) {});
}

struct GradientOperands : Operands {
  const Stored* forward_x;
  Stored* values_bar;
};

// Both gradients of a product, on its transposed pattern, where x is the incoming gradient. The one for its dense
// operand is conj(A) x, and the one for its values takes the dot product of the same rows of x with a row of that
// operand. So they share their gathers. BLOCK must be 1.
FLAT_KERNEL both_gradients(Flat flat, BalancedCsr A, Shape shape, GradientOperands given) {
  given.select(flat.system(), A, shape);
  const int columns = shape.columns, own = threadIdx.x % GROUP;
  const Span span(A, shape, flat.thread() / GROUP);
  const Stored* u = given.forward_x + (flat.system() * shape.height + span.row) * columns;
  for (int strip = 0; strip < columns; strip += GROUP * BUNDLE) {
    const int column = strip + own * BUNDLE;
    const Values u_row = column < columns ? cast<Value>(load_together(u + column)) : Values{};
    multiply_strip<true>(A, span, given, columns, column, [&](int first, Each<Stored>* x_rows) {
      Value dots[DEPTH] = {};
#pragma unroll
      for (int k = 0; k < DEPTH; ++k) {
        for (int j = 0; j < BUNDLE; ++j) dots[k] = dots[k] + Value(x_rows[k].at[j]) * conjugate(u_row.at[j]);
        if (column >= columns) dots[k] = Value(0);
      }
      const Value dot = warp_sum(sum_for_each_lane(dots), GROUP, DEPTH);
      if (own >= DEPTH || first + own >= span.length) return;
      Stored& result = given.values_bar[flat.system() * A.entries + given.place(span.begin + first + own)];
      result = Stored(strip ? Value(result) + dot : dot);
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
    for (int column = own * BUNDLE; column < (first < span.length ? columns : 0); column += DEPTH * BUNDLE) {
      const Values u_row = cast<Value>(load_together(u + column));
#pragma unroll
      for (int k = 0; k < DEPTH; ++k) {
        if (first + k < span.length) v_row[k] = load_together(v_rows[k] + column);
      }
#pragma unroll
      for (int k = 0; k < DEPTH; ++k) {
        for (int j = 0; j < BUNDLE; ++j) sums[k] = sums[k] + u_row.at[j] * conjugate(Value(v_row[k].at[j]));
      }
    }
    const Value sum = sum_for_each_lane(sums);
    if (first + own < span.length) given.result[flat.system() * A.entries + span.begin + first + own] = Stored(sum);
  }
}
