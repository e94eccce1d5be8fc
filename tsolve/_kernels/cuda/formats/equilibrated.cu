// The true residual, in the plain norm and with weighted rows. `Kernels.equilibrated_residual` in interface.py gives the
// mathematics, and portable/residuals.py the same steps in torch operations.
#include "storage.cuh"

constexpr double SMALLEST_NORMAL = sizeof(Real) == 4 ? 0x1p-126 : 0x1p-1022;

struct Diagonal {
  const Value* entries;
  int64 is_inverted;

  double size(int64 at) const { return is_inverted ? 1 / modulus(widen(entries[at])) : modulus(widen(entries[at])); }
};

struct Scaling {
  const double *rows, *columns, *spread;
};

// A null `x` or `correction` stands for zero.
struct Step {
  const Value *x, *correction;
  const double* unit;
};

TEAM_KERNEL equilibrated_residual(LaunchDescriptor launch, Matrix A, const Value* values, Diagonal diagonal,
                                  Scaling scaling, Step step, const Value* rhs, Value* iterate, Value* remainder,
                                  double* norms) {
  Team team(launch);
  A.select(launch);
  const int64 system = launch.system(), base = launch.task() * A.n;
  const double *rows = scaling.rows + system * A.n, *columns = scaling.columns + system * A.n;
  const double spread = scaling.spread[system];
  const bool is_uneven = spread > EVEN_SPREAD;
  const Value* b = rhs + base;
  Value *x = iterate + base, *r = remainder + base;

  Pair<double, Pair<Largest, Largest>> of_b{};
  bool has_overflowed = false;  // An empty column would hide that from the product.
  team.for_each(A.n, [&](Index i) {
    const double side = modulus(widen(b[i]));
    of_b = of_b + decltype(of_b){side / A.n, {{side * rows[i]}, {side / diagonal.size(system * A.n + i)}}};
    const Value old = step.x ? step.x[base + i] : Value(0);
    const Value moved = x[i] =
        step.correction ? Value(widen(old) + columns[i] * widen(step.correction[base + i]) / step.unit[launch.task()]) : old;
    has_overflowed |= !is_finite(moved);
  });
  of_b = team.sum(of_b);  // This is also the barrier after which all of x can be read.
  const double unit = unit_of(of_b.first), scaled_unit = unit_of(of_b.second.first.value);
  const double step_size = of_b.second.second.value;

  // Call visit(i, bᵢ − (A x)ᵢ, |bᵢ|, (|A||x|)ᵢ, the row's weight).
  const auto for_each_row = [&](auto visit) {
    const auto finish = [&](Index i, Value b_i, Pair<Wide, double> sums) {
      const double side = modulus(widen(b_i));
      const double least = fmax(1 / (spread * spread) / scaled_unit, SMALLEST_NORMAL / columns[i]) / rows[i];
      const double most = 4 * fmin(1 / scaled_unit / rows[i], diagonal.size(system * A.n + i) * step_size);
      const double terms = side > 0 ? fmin(sums.second + side, most) : sums.second;
      const double weight = is_uneven ? 1 / fmax(terms, least) : rows[i] * scaled_unit;
      visit(i, widen(b_i) - sums.first, side, sums.second, weight);
    };
    const auto term = [=](Value a, Index col) {
      const Wide product = widen(a) * widen(x[col]);
      return Pair<Wide, double>{product, modulus(product)};
    };
    if (step.x || step.correction) {
      A.reduce_rows(team, values + A.first_value(system), term, [=](Index i) { return b[i]; }, finish);
    } else {
      team.for_each(A.n, [&](Index i) { finish(i, b[i], {}); });
    }
  };
  const auto square = [](double number) { return number * number; };

  Doubles<4> plain{}, weighted{};  // The last of each is for the scaled residual: with all rows, and without some.
  double whole = 0;
  if (has_overflowed) plain.at[1] = nan("");
  for_each_row([&](Index i, Wide r_i, double side, double bound, double weight) {
    const Wide scaled = scaled_unit * (rows[i] * r_i);
    const double miss = modulus(r_i), all = real_dot(scaled, scaled), kept = miss * weight <= EPSILON ? 0 : all;
    plain = plain + Doubles<4>{square(side * unit), square(miss * unit), square(bound * unit), all};
    weighted = weighted + Doubles<4>{square(side * weight), square(miss * weight), square(bound * weight), kept};
    whole += square(scaled_unit * (rows[i] * side));
    r[i] = Value(scaled);
  });
  plain = team.sum(plain), weighted = team.sum(weighted), whole = sqrt(team.sum(whole));
  for (int k = 0; k < 4; ++k) plain.at[k] = sqrt(plain.at[k]), weighted.at[k] = sqrt(weighted.at[k]);

  const bool drops = is_uneven && weighted.at[1] > FLOOR_IN_EPSILONS * EPSILON * (weighted.at[0] + weighted.at[2]);
  const double left = drops ? weighted.at[3] : plain.at[3], further = is_uneven ? unit_of(left) : 1;
  if (is_uneven) {
    for_each_row([&](Index i, Wide r_i, double, double, double weight) {
      r[i] = drops && modulus(r_i) * weight <= EPSILON ? Value(0) : Value(further * (scaled_unit * (rows[i] * r_i)));
    });
  }
  if (!team.leads()) return;
  launch.report(norms, UNIT, Doubles<4>{unit, plain.at[0], plain.at[1], plain.at[2]});
  launch.report(norms, WEIGHTED_B_NORM, Doubles<4>{weighted.at[0], weighted.at[1], weighted.at[2], left / (whole + !whole)});
  launch.report(norms, R_UNIT, Doubles<1>{scaled_unit * further});
}
