// Conjugate gradients with one pass over the rows and one sum a step (Chen and Carson's predict and recompute, 2020).
//
// With z = M r and t = M A p, the step z <- z - alpha t changes rho = r^H z by alpha (alpha t^H A p - 2 z^H A p). So beta
// is known as soon as alpha is, and the next product can take z - alpha t before that is stored. The same pass finds
// the real rho, so the prediction's errors do not add up. M is Jacobi or nothing.
//
// Traffic for each row, unless the loop is resident: its entries, and z, t and p in and out, with x in every second
// step. Jacobi adds one read.
#include "krylov.cuh"

static_assert(COLUMN_BLOCK == 1 && !SWEEPS);

// A pass can defer its update of x to the next, which recovers the old p as (p - z) / beta. A smaller beta cancels.
constexpr Real LEAST_BETA_TO_DEFER = 0.25;

struct Scalars {
  double alpha, beta, last_curvature;
};

struct Row {
  Values z, t, p, x;
  Real m;
};

enum { RHO, CURVATURE, Z_WITH_AP, T_WITH_AP, SQUARES = JACOBI ? 4 : RHO };

// 1 / a for a normal number, by Newton's method. A division branches, so two of them would not overlap.
inline double reciprocal(double a) {
  double r;
  asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(r) : "d"(a));
  const double error = fma(-a, r, 1.0);
  r = fma(r, fma(error, error, error), r);
  return fma(r, fma(-a, r, 1.0), r);
}

TEAM_KERNEL cg(LaunchDescriptor launch, Matrix A, Arrays<Real> all, Sweeps, double* states) {
  LoopTeam team = all.team(launch, A);
  Task<Real> task(launch, team, A.n, all, states);
  if (!task.running()) return;
  const auto x = task.x;

  // In global memory, other blocks still read the old z and t while the new ones are written. So each has two places.
  // On the chip, the first vector is the quickest to multiply.
  const auto z_on = [&](int side) { return team.vector(RESIDENT ? 0 : 3 * side); };
  const auto t_on = [&](int side) { return team.vector(RESIDENT ? 1 : 3 * side + 1); };
  const Work p = team.vector(2);
  int side = task.is_new() ? 1 : task.parity();
  if (task.is_new()) {
    team.for_each(A.n, [&](Index i) {
      z_on(side).put(i, task.precondition(i, task.b[i])), t_on(side).put(i, {}), p.put(i, {});
    });
    team.wait();
  }

  Scalars c = task.carried<Scalars>();
  Real owed = 0;  // x still lacks this multiple of p - z.
  for (int step = task.is_new() ? -1 : 0; step < all.steps; ++step) {
    const Real alpha = c.alpha, beta = c.beta;
    const bool defers = !RESIDENT && side == 0 && beta >= LEAST_BETA_TO_DEFER;
    const Work z = z_on(side), t = t_on(side), next_z = z_on(!side), next_t = t_on(!side);
    const auto stepped = team.subtract(z, alpha, t);
    Doubles<JACOBI ? 5 : 4> terms{};
    team.multiply(
        stepped,
        [&](Index i) { return Row{z[i], t[i], p[i], defers ? Values{} : x[i], JACOBI ? task.inverse_diagonal[i] : 1}; },
        [&](Index i, Row old, Values product) {
          const Real m = JACOBI ? old.m : 1;
          const Values z_i = RESIDENT ? old.z : old.z - alpha * old.t;
          const Values p_i = z_i + beta * old.p, t_i = m * product + beta * old.t;
          if (!defers) x.put(i, (RESIDENT ? old.x : old.x + owed * (old.p - old.z)) + alpha * old.p, 1);
          if (!RESIDENT) next_z.put(i, z_i);
          p.put(i, p_i), team.put_subtrahend(next_t, i, t_i);

          const Values r_i = 1 / m * z_i, Ap_i = 1 / m * t_i;
          const auto add = [&](int sum, Values a, Values b) { terms.at[sum] += real_dot(a, b).at[0]; };
          add(RHO, r_i, z_i), add(CURVATURE, p_i, Ap_i), add(Z_WITH_AP, z_i, Ap_i), add(T_WITH_AP, t_i, Ap_i);
          if (JACOBI) add(SQUARES, r_i, r_i);
        });
    const auto sums = team.sum_before_subtracting(terms);
    const double rho = sums.at[RHO], curvature = sums.at[CURVATURE];
    const double length = Real(rho * reciprocal(curvature)), over_rho = reciprocal(rho);
    owed = defers ? alpha / beta : 0, side = !side;
    if (step < 0) task.begin_at(sums.at[SQUARES]);
    else task.count_step(sums.at[SQUARES]);

    task.stop_if(curvature == 0 || curvature * c.last_curvature < 0, NOT_POSITIVE_DEFINITE);
    task.stop_if(!isfinite(length), BREAKDOWN);
    if (!task.running()) break;
    c = {length, (rho + length * (length * sums.at[T_WITH_AP] - 2 * sums.at[Z_WITH_AP])) * over_rho, curvature};
  }

  if (owed != 0) team.for_each(A.n, [&](Index i) { x.put(i, x[i] + owed * (p[i] - z_on(side)[i]), 1); });
  task.suspend(team, c);
}
