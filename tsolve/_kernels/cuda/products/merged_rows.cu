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

// A round takes DEPTH columns of the union. Of its BLOCK x DEPTH entries a lane loads SHARE, all in one column. Those of a
// column are then neighbours in memory if this is a transpose, and those of a row if it is not.
constexpr int SHARE = BLOCK * DEPTH / GROUP;

// The sum of u[0]^H row over the matching lanes of the warp's four quarters, where u[i] belongs to the row i ^ (lane /
// DEPTH). In that order, a lane always sends the same registers, so it need not select among them.
inline Value dot_over_quarters(const Values (&u)[BLOCK], Each<Stored> row) {
  const auto of_half = [&](int i) {
    return add_dot(from_partner(add_dot(Value(0), u[i + 2], row), 2 * DEPTH), u[i], row);
  };
  return of_half(0) + from_partner(of_half(1), DEPTH);
}

// One group's rows times a column block of x. With GRADIENTS, this is both_gradients of wide_products.cu.
template <bool GRADIENTS>
void multiply_merged(const Unions& unions, int64 group, const GradientOperands& given, int columns, int column) {
  const unsigned own = threadIdx.x % GROUP;
  const int rows = max(int64(0), min(int64(BLOCK), unions.height - group * BLOCK));
  const Index begin = rows ? unions.starts[group] : 0, length = rows ? unions.starts[group + 1] - begin : 0;
  const int64 corner = group * BLOCK * columns + column;
  const Gather<unsigned> x(given.x, columns, column);  // y has over 500 rows, so no GPU has room for 4 GB in each.
  const auto row_at = [&](int i) { return GRADIENTS ? i ^ own / DEPTH : i; };
  const auto row_of = [&](int j) { return (j * GROUP + own) / DEPTH; };

  Values sums[BLOCK] = {}, u[BLOCK] = {};
  Index row_starts[SHARE];
  for (int j = 0; j < SHARE; ++j) row_starts[j] = row_of(j) < rows ? unions.row_starts[group * BLOCK + row_of(j)] : 0;
  for (int i = 0; GRADIENTS && i < BLOCK; ++i) {
    if (row_at(i) >= rows || column >= columns) continue;
    u[i] = cast<Value>(load_together(given.forward_x + corner + row_at(i) * columns));
  }

  // An entry takes three loads, each of which needs the last. They are a round apart, and the third joins the gathers.
  const auto column_at = [&](int first) {
    return first + own % DEPTH < length ? unions.columns[begin + first + own % DEPTH] : Column{};
  };
  const auto places_in = [&](Column of) {
    Each<Index, SHARE> places;
    for (int j = 0; j < SHARE; ++j) {
      const unsigned position = of.position(row_of(j));
      places.at[j] = position == Column::NOWHERE ? -1 : given.place(row_starts[j] + position);
    }
    return places;
  };
  Column current = column_at(0), next = column_at(DEPTH);
  Each<Index, SHARE> places = places_in(current);

#pragma unroll 1
  for (int first = 0; __any_sync(ALL_LANES, first < length); first += DEPTH) {
    __syncwarp();
    Board<Index>::post(0, current.col);
    __syncwarp();
    const auto cols = Board<Index>::read(0, 0, GROUP);
    Each<Stored> x_rows[DEPTH];
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) x_rows[k] = x[cols.at[k]];
    Value a[SHARE];
    for (int j = 0; j < SHARE; ++j) a[j] = places.at[j] < 0 ? Value(0) : Value(given.values[places.at[j]]);
    const auto next_places = places_in(next);
    current = next, next = column_at(first + 2 * DEPTH);

    unsigned has[SHARE];  // A bit for each lane of the group, with a byte for each row in this lane's order.
    for (int j = 0; j < SHARE; ++j) {
      has[j] = __ballot_sync(ALL_LANES, places.at[j] >= 0) >> (lane() & -GROUP);
      if (GRADIENTS) has[j] = __byte_perm(has[j], 0, 0x3210 ^ 0x1111 * row_at(0));
      Board<Value>::post(j, GRADIENTS ? conjugate(a[j]) : a[j]);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < BLOCK; ++i) {
      const int j = i * DEPTH / GROUP, lead = i * DEPTH % GROUP;
      const auto factors = Board<Value>::read(j, row_at(i) * DEPTH, GROUP);
#pragma unroll
      for (int k = 0; k < DEPTH; ++k) {  // A zero in place of an entry would spread an Inf in x.
        if (has[j] >> (lead + k) & 1) sums[i] = sums[i] + factors.at[k] * cast<Value>(x_rows[k]);
      }
    }
    if (GRADIENTS) {
      Value dots[DEPTH];
#pragma unroll
      for (int k = 0; k < DEPTH; ++k) dots[k] = dot_over_quarters(u, x_rows[k]);
      const Value dot = sum_for_each_lane(dots);
      if (places.at[0] >= 0) given.add_to_gradient(places.at[0], column, dot);
    }
    places = next_places;
  }
#pragma unroll
  for (int i = 0; i < BLOCK; ++i) {
    if (row_at(i) < rows && column < columns) store_result(given.y + corner + row_at(i) * columns, sums[i]);
  }
}

FLAT_KERNEL times_many_columns(Flat flat, BalancedCsr A, Shape shape, Unions unions, Operands given) {
  const Strip strip(flat, shape);
  given.select(strip.system, A, shape);
  given.values = kept(given.values);
  multiply_merged<false>(unions, flat.thread() / GROUP, {given}, shape.columns, strip.column);
}

#if GROUP == 32  // Then each dot product ends in the lane that has its entry.
FLAT_KERNEL both_gradients(Flat flat, BalancedCsr A, Shape shape, Unions unions, GradientOperands given) {
  given.select(flat.system(), A, shape);
  given.values = kept(given.values), given.values_bar = kept(given.values_bar);
  for (int strip = 0; strip < shape.columns; strip += GROUP * COLUMN_BLOCK) {
    multiply_merged<true>(unions, flat.thread() / GROUP, given, shape.columns,
                          strip + threadIdx.x % GROUP * COLUMN_BLOCK);
  }
}
#endif
