// The sweeps of _operators/equilibration.py as one loop, in which each system stops by itself. A thread takes a row.
#include "team.cuh"

// A's rows or its columns, in CSR. The members of a batch follow each other in one block-diagonal pattern.
struct Side {
  const Index *starts, *cols;
  const double* moduli;
};

struct Shape {
  int64 n, members, entries;
};

// `best` is (2, systems, n) and starts as the first logarithms. `work` is four more such arrays.
TEAM_KERNEL balance(LaunchDescriptor launch, Shape shape, Side rows, Side columns, const bool* is_active, double* best,
                    double* work) {
  const int64 system = launch.system(), n = shape.n, stride = launch.tasks * n, first_row = system % shape.members * n;
  if (!is_active[system]) return;
  Team team(launch);
  double *logs = work, *velocity = logs + 2 * stride, *factors = velocity + 2 * stride, *steps = factors + 2 * stride;
  const auto for_each_row = [&](auto visit) {
    team.for_each(n, [&](Index row) {
      for (int side = 0; side < 2; ++side) visit(side, row, side * stride + system * n + row);
    });
  };
  for_each_row([&](int, Index, int64 at) { logs[at] = best[at], factors[at] = exp2(best[at]), velocity[at] = 0; });

  double least = __longlong_as_double(0x7ff0000000000000), count = 0;  // Infinity.
  for (int sweep = 0; sweep <= MOST_SWEEPS; ++sweep) {
    team.wait();
    Pair<double, Largest> own{};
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
    });
    const auto all = team.sum(own);
    count = all.first >= 0 ? count + 1 : 0;
    const double imbalance = 2 * all.second.value, momentum = count / (count + 3);
    const bool is_best = imbalance < fmax(PROGRESS_OF_A_SWEEP * least, BALANCE_TOLERANCE);
    for_each_row([&](int, Index, int64 at) {
      if (is_best) best[at] = logs[at];
      velocity[at] = momentum * velocity[at] + steps[at];
      logs[at] = fmax(-MAX_EXPONENT / 2.0, fmin(logs[at] + momentum * velocity[at] + steps[at], MAX_EXPONENT / 2.0));
      factors[at] = exp2(logs[at]);
    });
    if (imbalance < BALANCE_TOLERANCE) return;
    if (is_best) least = imbalance;
  }
}
