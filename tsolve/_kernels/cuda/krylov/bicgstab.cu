// BiCGSTAB, preconditioned on the right, with five barriers an iteration.
//
// The half-step residual s overwrites r. Without a preconditioner, y = M p and z = M s are p and r themselves.
//
// Traffic for each row, unless the loop is resident: its entries twice, 14 vector reads and 6 writes.
#include "krylov.cuh"

struct Scalars {
  Wide rho;
  Value beta, omega;
};

using Sums = Pair<Each<Wide>, Each<double>>;

TEAM_KERNEL bicgstab(LaunchDescriptor launch, Matrix A, Arrays<Value> all, Sweeps M, double* states) {
  LoopTeam team = all.team(launch, A);
  Task<Value> task(launch, team, A.n, all, states);
  if (!task.running()) return;
  const auto x = task.x;
  const Work r = team.vector(0), p = team.vector(1), v = team.vector(2), t = team.vector(3);
  const Work y = JACOBI || SWEEPS ? team.vector(4) : p, z = JACOBI || SWEEPS ? team.vector(5) : r;
  const auto shadow = task.shadow;
  Scalars c = task.carried<Scalars>();
  if (task.is_new()) {
    Sums sums{};
    team.for_each(A.n, [&](Index i) {
      const Values r_i = task.b[i];
      sums = sums + Sums{dot(shadow[i], r_i), real_dot(r_i, r_i)};
      r.put(i, r_i), p.put(i, {}), v.put(i, {});
    });
    c.rho = task.begin(team, sums.first, sums.second);
  }

  for (int step = 0; step < all.steps && task.running(); ++step) {
    const Values betas = spread(c.beta), last_omegas = spread(c.omega);
    team.for_each(A.n, [&](Index i) {
      const Values p_i = r[i] + betas * (p[i] - last_omegas * v[i]);
      if (JACOBI) y.put(i, task.precondition(i, p_i));
      p.put(i, p_i);
    });
    if constexpr (SWEEPS) M.apply(launch, team, p.data, y.data);
    else team.wait();

    Each<Wide> pivots{};
    team.multiply(
        y, [=](Index i) { return shadow[i]; },
        [&](Index i, Values shadow_i, Values v_i) { v.put(i, v_i), pivots = pivots + dot(shadow_i, v_i); });
    const Value alpha(c.rho / team.sum(pivots));
    task.stop_if(alpha == Value(0) || !isfinite(modulus(alpha)), BREAKDOWN);
    const unsigned running = task.running();
    if (!running) break;

    const Values alphas = spread(alpha);
    team.for_each(A.n, [&](Index i) {
      const Values s_i = r[i] - alphas * v[i];
      if (JACOBI) z.put(i, task.precondition(i, s_i));
      r.put(i, s_i);
    });
    if constexpr (SWEEPS) M.apply(launch, team, r.data, z.data);
    else team.wait();

    Sums sums{};
    team.multiply(
        z, [=](Index i) { return r[i]; },
        [&](Index i, Values s_i, Values t_i) { t.put(i, t_i), sums = sums + Sums{dot(t_i, s_i), real_dot(t_i, t_i)}; });
    const auto [overlap, t_squares] = team.sum(sums);
    const Value omega = t_squares > 0 && isfinite(t_squares) ? Value(overlap / t_squares) : Value(0);

    sums = {};
    const Values omegas = spread(omega);
    team.for_each(A.n, [&](Index i) {
      const Values x_i = x[i] + alphas * y[i] + omegas * z[i], r_i = r[i] - omegas * t[i];
      sums = sums + Sums{dot(shadow[i], r_i), real_dot(r_i, r_i)};
      x.put(i, x_i, running), r.put(i, r_i);
    });
    const auto [rho, squares] = team.sum(sums);
    task.count_step(squares);
    task.stop_if(omega == Value(0), BREAKDOWN);
    c = {rho, Value(rho / c.rho * widen(alpha / omega)), omega};
  }
  task.suspend(team, c);
}
