// The product with a packed matrix, and the true residual.
#include "storage.cuh"

TEAM_KERNEL apply(LaunchDescriptor launch, Matrix A, const Value* values, const Value* x, Value* y) {
  Team team(launch);
  A.select(launch);
  const int64 base = launch.task() * A.n;
  multiply(
      team, A, values + A.first_value(launch.system()), x + base, [](Index) { return Nothing(); },
      [&](Index row, Nothing, Value product) { y[base + row] = product; });
}

// A null `previous` or `correction` stands for zero, and a null `scale` for one.
TEAM_KERNEL residual(LaunchDescriptor launch, Matrix A, const Value* values, const double* scale, const Value* rhs,
                     const Value* previous, const Value* correction, Value* iterate, Value* remainder, double* norms) {
  Team team(launch);
  A.select(launch);
  const int64 system = launch.system(), base = launch.task() * A.n;
  const Value* b = rhs + base;
  Value *x = iterate + base, *r = remainder + base;
  const auto fetch_b = [=](Index i) { return b[i]; };

  double magnitude = 0;
  const double weight = 1.0 / A.n;
  team.for_each<4>(A.n, fetch_b, [&](Index, Value b_i) { magnitude += modulus(widen(b_i)) * weight; });
  const double unit = unit_of(team.sum(magnitude));
  const double x_unit = scale ? unit / scale[system] : unit, step = 1 / x_unit;

  Doubles<3> squares{};
  team.for_each<2>(
      A.n,
      [=](Index i) {
        return Pair<Value, Value>{previous ? previous[base + i] : Value(0), correction ? correction[base + i] : Value(0)};
      },
      [&](Index i, Pair<Value, Value> old) {
        const Value moved = x[i] = correction ? Value(widen(old.first) + step * widen(old.second)) : old.first;
        if (!is_finite(moved)) squares.at[1] = nan("");  // An empty column would hide it from the product.
      });

  const auto finish = [&](Index i, Value b_i, Wide product, double bound) {
    const Wide target = unit * widen(b_i), miss = target - product;
    r[i] = Value(miss);
    squares = squares + Doubles<3>{real_dot(target, target), real_dot(miss, miss), bound * bound};
  };
  if (previous || correction) {
    team.wait();
    A.reduce_rows(
        team, values + A.first_value(system),
        [=](Value a, Index col) {
          const Wide term = widen(a) * widen(x[col]);
          return Pair<Wide, double>{term, modulus(term)};
        },
        fetch_b,
        [&](Index i, Value b_i, Pair<Wide, double> sums) { finish(i, b_i, x_unit * sums.first, x_unit * sums.second); });
  } else {
    team.for_each<4>(A.n, fetch_b, [&](Index i, Value b_i) { finish(i, b_i, Wide(0), 0); });
  }
  squares = team.sum(squares);
  if (team.leads())
    launch.report(norms, 0, Doubles<4>{unit, sqrt(squares.at[0]), sqrt(squares.at[1]), sqrt(squares.at[2])});
}
