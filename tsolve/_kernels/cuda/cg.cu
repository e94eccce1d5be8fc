// Conjugate gradients with two barriers an iteration.
//
// s = A p follows from s <- A z + beta s, so the product need not wait for the new p. The step in x is put off
// until p is read anyway, and r = z / m is never stored.
//
// Traffic for each row: its entries, six vector reads and four writes. Jacobi adds one read.
#include "krylov.cuh"

struct Scalars {
  double rho, beta, last_curvature;
};

struct Row {
  Value z, p, s, x;
};

struct Update {
  Value z, s;
  Real m;
};

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1) cg(Crew crew, SlicedEll A, Arrays<Real> all, double* states) {
  Team team(crew);
  Task<Real> task(crew, team, A, all, states);
  if (task.stop != RUNNING) return;
  Value *x = task.x, *z = task.vector(0), *p = task.vector(1), *s = task.vector(2);
  Scalars c = task.carried<Scalars>();
  if (task.iterations == 0) {
    double squares = 0;
    team.for_each(A.n, [&](Index i) {
      const Value r_i = task.b[i], z_i = task.precondition(i, r_i);
      z[i] = z_i, p[i] = s[i] = Value(0);
      c.rho += real_dot(r_i, z_i), squares += real_dot(r_i, r_i);
    });
    c.rho = task.begin(team, c.rho, squares);
  }

  Real alpha = 0;
  for (int step = 0; step < all.steps && task.stop == RUNNING; ++step) {
    double curvature = 0;
    const Real beta = c.beta;
    A.multiply(
        team, task.values, z, [=](Index i) { return Row{z[i], p[i], s[i], load_once(x + i)}; },
        [&](Index i, Row old, Value product) {
          const Value p_i = old.z + beta * old.p, s_i = product + beta * old.s;
          store_once(x + i, old.x + alpha * old.p), p[i] = p_i, s[i] = s_i;
          curvature += real_dot(p_i, s_i);
        });
    curvature = team.sum(curvature);
    alpha = c.rho / curvature;
    if (curvature == 0 || curvature * c.last_curvature < 0) task.stop = INDEFINITE;
    else if (!isfinite(alpha)) task.stop = BREAKDOWN;
    if (task.stop != RUNNING) {
      alpha = 0;
      break;
    }

    double rho = 0, squares = 0;
    team.for_each<sizeof(Value) <= 8 ? 4 : 2>(
        A.n, [&](Index i) { return Update{z[i], s[i], JACOBI ? task.inverse_pivots[i] : Real(1)}; },
        [&](Index i, Update old) {
          const Value z_i = old.z - alpha * old.m * old.s, r_i = 1 / old.m * z_i;
          z[i] = z_i;
          rho += real_dot(r_i, z_i), squares += real_dot(r_i, r_i);
        });
    if constexpr (JACOBI) {
      const auto sums = team.sum(Pair<double, double>{rho, squares});
      rho = sums.first, squares = sums.second;
    } else {
      rho = squares = team.sum(squares);
    }
    c = {rho, rho / c.rho, curvature};
    task.count_step(squares);
  }

  if (alpha != 0) team.for_each(A.n, [=](Index i) { x[i] = x[i] + alpha * p[i]; });
  task.suspend(team, c);
}
