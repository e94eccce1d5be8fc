// Convert CSR to the chosen storage: the offsets once for each pattern, and the values, with their statistics and
// diagonal, for each solve. Load-balanced CSR reads the values in place, so it skips the copy.
#include "storage.cuh"

TEAM_KERNEL fill_offsets(LaunchDescriptor launch, Matrix A, const Index* starts, const Index* cols, Offset* offsets) {
  const Team team(launch);
#if BALANCED
  for (Index t = A.first_tiles[launch.system()] + team.warp(); t < A.first_tiles[launch.system() + 1];
       t += team.warps()) {
    const Tile tile = A.tiles[t];
    for (Index at = tile.begin + lane(); at < tile.end; at += WARP) offsets[at] = cols[at] - origin_of(tile.row);
  }
#else
  const auto put = [=](int64 slot, Index row, int64 entry) {
    if (slot / WARP % BLOCK) return;
    offsets[slot / WARP / BLOCK * WARP + lane()] = entry < 0 ? 0 : cols[entry] - A.origin(row);
  };
  A.for_each_slot(team, starts, put, [](Index) {});
#endif
}

#if !BALANCED
// Whether each slice has the offsets of the one before.
TEAM_KERNEL find_repeats(LaunchDescriptor launch, Matrix A, bool* is_repeat) {
  const Team team(launch);
  for (Index s = team.warp(); s < A.slice_count(); s += team.warps()) {
    const Slice slice = A.slices[s];
    const Offset* own = A.offsets + slice.start + lane();
    bool is_same = s > 0 && A.slices[s - 1].width == slice.width;
    for (int k = 0; is_same && k < slice.width; ++k) is_same = own[k * WARP] == own[(k - slice.width) * WARP];
    is_same = __all_sync(ALL_LANES, is_same);
    if (lane() == 0) is_repeat[s] = is_same;
  }
}
#endif

inline Value value_at(const Index* starts, const Index* cols, const Value* values, Index row, Index col) {
  Index low = starts[row], high = starts[row + 1];
  while (low < high) {
    const Index middle = low + (high - low) / 2;
    if (cols[middle] == col) return values[middle];
    if (cols[middle] < col) low = middle + 1;
    else high = middle;
  }
  return Value(0);
}

struct RowSums {
  double norm, asymmetry;
  Value a_ii;
  double smallest;  // Of the moduli that are not zero, if there are any.
  friend RowSums operator+(RowSums a, RowSums b) {
    const double smallest = a.smallest == 0 || b.smallest == 0 ? a.smallest + b.smallest : fmin(a.smallest, b.smallest);
    return {a.norm + b.norm, a.asymmetry + b.asymmetry, a.a_ii + b.a_ii, smallest};
  }
};

// A negative `asymmetry_allowed` skips the test for symmetry. It is in epsilons of each row's 1-norm. With `inverts` at 1,
// `diagonal` gets the inverses of its entries, and at 2 those of their moduli.
TEAM_KERNEL pack(LaunchDescriptor launch, Matrix A, const Index* __restrict__ starts, const Index* __restrict__ cols,
                 const Value* __restrict__ values, Value* __restrict__ packed, Value* __restrict__ diagonal,
                 int64 asymmetry_allowed, int64 inverts, double* found) {
  Team team(launch);
  A.select(launch);
  const int64 system = launch.system();
  values += BALANCED ? A.first_value(system) : system * starts[A.n];

  const auto of_entry = [=](Value a, Index row, Index col) {
    double asymmetry = 0;
    if (asymmetry_allowed >= 0) asymmetry = modulus(widen(a) - conjugate(widen(value_at(starts, cols, values, col, row))));
    const double size = modulus(widen(a));
    return RowSums{size, asymmetry, col == row ? a : Value(0), size};
  };
  double exponents = 0, largest = 0, least = __longlong_as_double(0x7ff0000000000000);  // Infinity.
  int filled = 0, broken = 0, positive = 0, negative = 0, zero = 0, asymmetric = 0;
  const auto tally = [&](Index row, Nothing, RowSums sums) {
    const auto [norm, asymmetry, a_ii, smallest] = sums;
    const bool is_filled = norm > 0 && isfinite(norm);
    filled += is_filled, broken += !isfinite(norm), exponents += is_filled ? exponent_of(norm) : 0;
    if (is_filled) largest = fmax(largest, norm), least = fmin(least, a_ii == Value(0) ? smallest : modulus(widen(a_ii)));
    positive += real_part(a_ii) > 0, negative += real_part(a_ii) < 0, zero += a_ii == Value(0);
    asymmetric += asymmetry_allowed >= 0 && asymmetry > asymmetry_allowed * EPSILON * norm;
    const Value nonzero = a_ii == Value(0) ? Value(is_filled ? norm : 1) : a_ii;
    diagonal[system * A.n + row] = inverts ? Value(1) / (inverts == 2 ? Value(modulus(nonzero)) : nonzero) : nonzero;
  };

#if BALANCED
  A.reduce_entries(
      team, values, [&](Value a, const Tile& tile, Index at, Index col) { return of_entry(a, A.row_of(tile, at), col); },
      [](Index) { return Nothing(); }, tally);
#else
  packed += A.first_value(system);
  RowSums sums{};
  A.for_each_slot(
      team, starts,
      [&](int64 slot, Index row, int64 entry) {
        const Value a = packed[slot] = entry < 0 ? Value(0) : values[entry];
        if (entry >= 0) sums = sums + of_entry(a, row, cols[entry]);
      },
      [&](Index row) { tally(row, Nothing(), sums), sums = {}; });
#endif
  const auto of_rows = team.sum(Doubles<4>{double(filled), exponents, double(broken), double(asymmetric)});
  const Doubles<3> signs{double(positive), double(negative), double(zero)};
  const auto [of_diagonal, extremes] = team.sum(Pair<Doubles<3>, Pair<Largest, Largest>>{signs, {{largest}, {1 / least}}});
  if (!team.leads()) return;
  launch.report(found, 0, of_rows), launch.report(found, 4, of_diagonal);
  launch.report(found, 7, Doubles<1>{extremes.first.value * extremes.second.value});
}
