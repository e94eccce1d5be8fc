// Conjugate gradients with two barriers an iteration, for what cg_one_sum.cu does not suit.
//
// s = A p follows from s <- A z + beta s, so the product need not wait for the new p. The step in x is put off
// until p is read anyway, and r = z / m is stored only for sweeps.
//
// Traffic for each row: its entries, six vector reads and four writes. Jacobi adds one read.
#include "krylov.cuh"

struct Scalars {
  double rho, beta, last_curvature;
};

struct Row {
  Values z, p, s, x;
};

struct Pending {
  Values z, s;
  Real m;
};

TEAM_KERNEL cg(LaunchDescriptor launch, Matrix A, Arrays<Real> all, Sweeps M, double* states) {
  LoopTeam team = all.team(launch, A);
  Task<Real> task(launch, team, A.n, all, states);
  if (!task.running()) return;
  const auto x = task.x;
  const Work z = team.vector(0), p = team.vector(1), s = team.vector(2), r = team.vector(3);
  Scalars c = task.carried<Scalars>();
  if (task.is_new()) {
    Each<double> rho{}, squares{};
    if constexpr (SWEEPS) M.apply(launch, team, task.b.data, z.data);
    team.for_each(A.n, [&](Index i) {
      const Values r_i = task.b[i], z_i = SWEEPS ? z[i] : task.precondition(i, r_i);
      if (SWEEPS) r.put(i, r_i);
      z.put(i, z_i), p.put(i, {}), s.put(i, {});
      rho = rho + real_dot(r_i, z_i), squares = squares + real_dot(r_i, r_i);
    });
    c.rho = task.begin(team, rho, squares);
  }

  Each<Real> alpha{};
  unsigned owed = 0;  // The columns of x that still lack the last step.
  for (int step = 0; step < all.steps && task.running(); ++step) {
    Each<double> curvatures{};
    const auto beta = spread<Real>(c.beta);
    team.multiply(
        z, [=](Index i) { return Row{z[i], p[i], s[i], x[i]}; },
        [&](Index i, Row old, Values product) {
          const Values p_i = old.z + beta * old.p, s_i = product + beta * old.s;
          x.put(i, old.x + alpha * old.p, owed), p.put(i, p_i), s.put(i, s_i);
          curvatures = curvatures + real_dot(p_i, s_i);
        });
    const double curvature = team.sum(curvatures);
    const Real length = c.rho / curvature;
    task.stop_if(curvature == 0 || curvature * c.last_curvature < 0, NOT_POSITIVE_DEFINITE);
    task.stop_if(!isfinite(length), BREAKDOWN);
    alpha = spread(length), owed = task.running();
    if (!owed) break;

    Each<double> rhos{}, squares{};
    if constexpr (SWEEPS) {
      using Two = Pair<Values, Values>;
      team.for_each<2>(
          A.n, [&](Index i) { return Two{r[i], s[i]}; },
          [&](Index i, Two old) {
            const Values r_i = old.first - alpha * old.second;
            r.put(i, r_i), squares = squares + real_dot(r_i, r_i);
          });
      task.count_step(team.sum(squares));
      if (!task.running()) break;
      M.apply(launch, team, r.data, z.data);
      team.for_each<2>(
          A.n, [&](Index i) { return Two{r[i], z[i]}; },
          [&](Index, Two own) { rhos = rhos + real_dot(own.first, own.second); });
      const double rho = team.sum(rhos);
      c = {rho, rho / c.rho, curvature};
      continue;
    }
    team.for_each<sizeof(Value) <= 8 ? 4 : 2>(
        A.n, [&](Index i) { return Pending{z[i], s[i], JACOBI ? task.inverse_diagonal[i] : Real(1)}; },
        [&](Index i, Pending old) {
          const Values z_i = old.z - old.m * alpha * old.s, r_i = 1 / old.m * z_i;
          z.put(i, z_i);
          rhos = rhos + real_dot(r_i, z_i), squares = squares + real_dot(r_i, r_i);
        });
    Pair<double, double> sums;
    if constexpr (JACOBI) sums = team.sum(Pair<Each<double>, Each<double>>{rhos, squares});
    else sums.first = sums.second = team.sum(squares);
    c = {sums.first, sums.first / c.rho, curvature};
    task.count_step(sums.second);
  }

  if (owed) team.for_each(A.n, [=](Index i) { x.put(i, x[i] + alpha * p[i], owed); });
  task.suspend(team, c);
}
