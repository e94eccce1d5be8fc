// BiCGSTAB, preconditioned on the right, with five barriers an iteration.
//
// The half-step residual s overwrites r. Without Jacobi, y = M p and z = M s are p and r themselves.
//
// Traffic for each row: its entries twice, 14 vector reads and 6 writes.
#include "krylov.cuh"

struct Scalars {
  Wide rho;
  Value beta, omega;
};

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1) bicgstab(Crew crew, SlicedEll A, Arrays<Value> all, double* states) {
  Team team(crew);
  Task<Value> task(crew, team, A, all, states);
  if (task.stop != RUNNING) return;
  Value *x = task.x, *r = task.vector(0), *p = task.vector(1), *v = task.vector(2), *t = task.vector(3);
  Value *y = JACOBI ? task.vector(4) : p, *z = JACOBI ? task.vector(5) : r;
  const Value* shadow = task.shadow;
  Scalars c = task.carried<Scalars>();
  if (task.iterations == 0) {
    double squares = 0;
    team.for_each(A.n, [&](Index i) {
      const Value r_i = task.b[i];
      c.rho = c.rho + dot(shadow[i], r_i), squares += real_dot(r_i, r_i);
      r[i] = r_i, p[i] = v[i] = Value(0);
    });
    c.rho = task.begin(team, c.rho, squares);
  }

  for (int step = 0; step < all.steps && task.stop == RUNNING; ++step) {
    team.for_each(A.n, [&](Index i) {
      const Value p_i = r[i] + c.beta * (p[i] - c.omega * v[i]);
      if (JACOBI) y[i] = task.precondition(i, p_i);
      p[i] = p_i;
    });
    team.wait();

    Wide pivot{};
    A.multiply(
        team, task.values, y, [=](Index i) { return shadow[i]; },
        [&](Index i, Value shadow_i, Value v_i) { v[i] = v_i, pivot = pivot + dot(shadow_i, v_i); });
    const Value alpha(c.rho / team.sum(pivot));
    if (alpha == Value(0) || !isfinite(modulus(alpha))) {
      task.stop = BREAKDOWN;
      break;
    }

    team.for_each(A.n, [&](Index i) {
      const Value s_i = r[i] - alpha * v[i];
      if (JACOBI) z[i] = task.precondition(i, s_i);
      r[i] = s_i;
    });
    team.wait();

    using Sums = Pair<Wide, double>;
    Sums sums{};
    A.multiply(
        team, task.values, z, [=](Index i) { return r[i]; },
        [&](Index i, Value s_i, Value t_i) { t[i] = t_i, sums = sums + Sums{dot(t_i, s_i), real_dot(t_i, t_i)}; });
    sums = team.sum(sums);
    const Value omega = sums.second > 0 ? Value(sums.first / sums.second) : Value(0);

    sums = {};
    team.for_each(A.n, [&](Index i) {
      const Value x_i = x[i] + alpha * y[i] + omega * z[i], r_i = r[i] - omega * t[i];
      sums = sums + Sums{dot(shadow[i], r_i), real_dot(r_i, r_i)};
      x[i] = x_i, r[i] = r_i;
    });
    sums = team.sum(sums);
    task.count_step(sums.second);
    if (task.stop == RUNNING && omega == Value(0)) task.stop = BREAKDOWN;
    c = {sums.first, Value(sums.first / c.rho * widen(alpha / omega)), omega};
  }
  task.suspend(team, c);
}
