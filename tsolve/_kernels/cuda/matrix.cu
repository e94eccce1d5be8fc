// Everything that the solver does with a matrix, other than iterating.
#include "sliced_ell.cuh"

using Triple = Pair<double, Pair<double, double>>;

inline void report(double* table, int64 tasks, int64 task, int first_row, Triple sums) {
  table[first_row * tasks + task] = sums.first;
  table[(first_row + 1) * tasks + task] = sums.second.first;
  table[(first_row + 2) * tasks + task] = sums.second.second;
}

inline int exponent_of(double x) {
  int exponent;
  frexp(x, &exponent);
  return exponent;
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1)
    survey(Crew crew, SlicedEll A, const Value* values, Value* pivots, double* found) {
  Team team(crew);
  const int64 system = crew.task();
  double exponents = 0;
  int filled = 0, broken = 0, positive = 0, negative = 0, zero = 0;
  A.sweep(
      team, values + system * A.padded_entries,
      [](Value a, Index row, Index col) { return Pair<double, Value>{modulus(widen(a)), row == col ? a : Value(0)}; },
      [](Index) { return Nothing(); },
      [&](Index row, Nothing, Pair<double, Value> sums) {
        const auto [norm, pivot] = sums;
        const bool is_filled = norm > 0 && isfinite(norm);
        filled += is_filled, broken += !isfinite(norm), exponents += is_filled ? exponent_of(norm) : 0;
        positive += real_part(pivot) > 0, negative += real_part(pivot) < 0, zero += pivot == Value(0);
        pivots[system * A.n + row] = pivot == Value(0) ? Value(is_filled ? norm : 1) : pivot;
      });
  const Triple of_rows = team.sum(Triple{double(filled), {exponents, double(broken)}});
  const Triple of_pivots = team.sum(Triple{double(positive), {double(negative), double(zero)}});
  if (team.leads()) report(found, crew.tasks, system, 0, of_rows), report(found, crew.tasks, system, 3, of_pivots);
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1)
    apply(Crew crew, SlicedEll A, const Value* values, const Value* x, Value* y) {
  Team team(crew);
  const int64 base = crew.task() * A.n;
  A.multiply(
      team, values + crew.system() * A.padded_entries, x + base, [](Index) { return Nothing(); },
      [&](Index row, Nothing, Value product) { y[base + row] = product; });
}

// A null `previous` or `correction` stands for zero, and a null `scale` for one.
extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1)
    residual(Crew crew, SlicedEll A, const Value* values, const double* scale, const Value* rhs, const Value* previous,
             const Value* correction, Value* iterate, Value* remainder, double* norms) {
  Team team(crew);
  const int64 task = crew.task(), system = crew.system(), base = task * A.n;
  const Value* b = rhs + base;
  Value *x = iterate + base, *r = remainder + base;
  const auto fetch_b = [=](Index i) { return b[i]; };

  double magnitude = 0;
  const double weight = 1.0 / A.n;
  team.for_each<4>(A.n, fetch_b, [&](Index, Value b_i) { magnitude += modulus(widen(b_i)) * weight; });
  magnitude = team.sum(magnitude);
  const int exponent = isfinite(magnitude) ? exponent_of(magnitude) : 0;
  const double unit = ldexp(1.0, -max(-MAX_EXPONENT, min(exponent, MAX_EXPONENT)));
  const double x_unit = scale ? unit / scale[system] : unit, step = 1 / x_unit;

  team.for_each<2>(
      A.n,
      [=](Index i) {
        return Pair<Value, Value>{previous ? previous[base + i] : Value(0), correction ? correction[base + i] : Value(0)};
      },
      [=](Index i, Pair<Value, Value> old) {
        x[i] = correction ? Value(widen(old.first) + step * widen(old.second)) : old.first;
      });

  Triple squares{};
  const auto finish = [&](Index i, Value b_i, Wide product, double bound) {
    const Wide target = unit * widen(b_i), miss = target - product;
    r[i] = Value(miss);
    squares = squares + Triple{real_dot(target, target), {real_dot(miss, miss), bound * bound}};
  };
  if (previous || correction) {
    team.wait();
    A.sweep(
        team, values + system * A.padded_entries,
        [=](Value a, Index, Index col) {
          const Wide term = widen(a) * widen(x[col]);
          return Pair<Wide, double>{term, modulus(term)};
        },
        fetch_b,
        [&](Index i, Value b_i, Pair<Wide, double> sums) { finish(i, b_i, x_unit * sums.first, x_unit * sums.second); });
  } else {
    team.for_each<4>(A.n, fetch_b, [&](Index i, Value b_i) { finish(i, b_i, Wide(0), 0); });
  }
  squares = team.sum(squares);
  if (team.leads()) {
    norms[task] = unit;
    report(norms, crew.tasks, task, 1, {sqrt(squares.first), {sqrt(squares.second.first), sqrt(squares.second.second)}});
  }
}
