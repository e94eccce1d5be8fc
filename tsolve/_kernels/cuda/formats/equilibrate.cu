// The scaling of _operators/equilibration.py in one launch, in which each system stops by itself. A thread takes a row.
#include "team.cuh"

// A's rows or its columns, in CSR. The members of a batch follow each other in one block-diagonal pattern.
struct Side {
  const Index *starts, *cols;
  const double* moduli;
};

struct Shape {
  int64 n, members, entries;
};

inline double clipped(double exponent) { return fmax(-MAX_EXPONENT / 2.0, fmin(exponent, MAX_EXPONENT / 2.0)); }

// `best` is (2, systems, n). It holds logarithms, and in the end R and C. `work` is four more such arrays.
TEAM_KERNEL equilibrate(LaunchDescriptor launch, Shape shape, Side rows, Side columns, const Value* diagonal,
                        const double* zeros_on_diagonal, double* best, double* spreads, double* work) {
  const int64 system = launch.system(), n = shape.n, stride = launch.tasks * n, first_row = system % shape.members * n;
  Team team(launch);
  double *logs = work, *velocity = logs + 2 * stride, *factors = velocity + 2 * stride, *steps = factors + 2 * stride;
  const auto for_each_row = [&](auto visit) {
    team.for_each(n, [&](Index row) {
      for (int side = 0; side < 2; ++side) visit(side, row, side * stride + system * n + row);
    });
  };
  for_each_row([&](int, Index row, int64 at) {
    const double first = -0.5 * log2(modulus(widen(diagonal[system * n + row])));
    best[at] = logs[at] = isfinite(first) ? first : 0, factors[at] = exp2(logs[at]), velocity[at] = 0;
  });

  double least = __longlong_as_double(0x7ff0000000000000), count = 0;  // Infinity.
  for (int sweep = 0; sweep <= MOST_SWEEPS; ++sweep) {
    team.wait();
    Pair<double, Largest> own{};
    Largest excess{};
    for_each_row([&](int side, Index row, int64 at) {
      const Side A = side ? columns : rows;
      const double *moduli = A.moduli + system / shape.members * shape.entries;
      const double* others = factors + (1 - side) * stride + system * n - first_row;
      double norm = 0;
#pragma unroll 4
      for (Index k = A.starts[first_row + row]; k < A.starts[first_row + row + 1]; ++k) norm += moduli[k] * others[A.cols[k]];
      norm *= factors[at];
      steps[at] = norm > 0 && isfinite(norm) ? -0.5 * log2(norm) : 0;
      own = own + decltype(own){steps[at] * velocity[at], {fabs(steps[at])}};
      if (side) {
        const double of_row = -2 * steps[at - stride], of_column = -2 * steps[at];
        excess = excess + Largest{fmax(fmax(of_row, of_column) / LARGEST_NORM, fabs(of_row - of_column) / LARGEST_SKEW)};
      }
    });
    if (sweep == 0 && zeros_on_diagonal[system] == 0 && team.sum(excess).value <= 1) break;
    const auto all = team.sum(own);
    count = all.first >= 0 ? count + 1 : 0;
    const double imbalance = 2 * all.second.value, momentum = count / (count + 3);
    const bool is_best = imbalance < fmax(PROGRESS_OF_A_SWEEP * least, BALANCE_TOLERANCE);
    for_each_row([&](int, Index, int64 at) {
      if (is_best) best[at] = logs[at];
      velocity[at] = momentum * velocity[at] + steps[at];
      logs[at] = clipped(logs[at] + momentum * velocity[at] + steps[at]);
      factors[at] = exp2(logs[at]);
    });
    if (imbalance < BALANCE_TOLERANCE) break;
    if (is_best) least = imbalance;
  }

  using Range = Pair<Largest, Largest>;  // Of the factors, and of their reciprocals.
  Pair<Range, Range> ranges{};
  team.for_each(n, [&](Index row) {
    double &of_row = best[system * n + row], &of_column = best[stride + system * n + row];
    const double common = rint((of_row + of_column) / 2), opposite = rint((of_row - of_column) / 2);
    of_row = ldexp(1.0, int(clipped(common + opposite))), of_column = ldexp(1.0, int(clipped(common - opposite)));
    ranges = ranges + decltype(ranges){{{of_row}, {1 / of_row}}, {{of_column}, {1 / of_column}}};
  });
  ranges = team.sum(ranges);
  const auto spread_of = [](Range range) { return sqrt(range.first.value) * sqrt(range.second.value); };
  if (team.leads()) spreads[system] = spread_of(ranges.first) * spread_of(ranges.second);
}
