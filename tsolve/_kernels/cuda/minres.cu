// MINRES with three barriers an iteration. _methods/minres.py derives the recurrence and its names.
//
// Each new Lanczos vector u and direction w overwrites the one from two steps before. Without Jacobi, z is u and
// the residual's norm is phi_bar, so neither z nor r is stored.
//
// Traffic for each row: its entries, eight vector reads and four writes. Jacobi adds four reads and two writes.
#include "krylov.cuh"

struct Scalars {
  double beta, last_beta, phi_bar, cosine, sine, delta_bar, epsilon;
};

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1) minres(Crew crew, SlicedEll A, Arrays<Real> all, double* states) {
  Team team(crew);
  Task<Real> task(crew, team, A, all, states);
  if (task.stop != RUNNING) return;
  Value *x = task.x, *r = task.vector(5);
  Scalars c = task.carried<Scalars>();
  if (task.iterations == 0) {
    double product = 0, squares = 0;
    team.for_each(A.n, [&](Index i) {
      const Value u_i = task.b[i], z_i = task.precondition(i, u_i);
      task.vector(0)[i] = u_i, task.vector(1)[i] = task.vector(2)[i] = task.vector(3)[i] = Value(0);
      if (JACOBI) task.vector(4)[i] = z_i, r[i] = u_i;
      product += real_dot(u_i, z_i), squares += real_dot(u_i, u_i);
    });
    c.beta = c.last_beta = c.phi_bar = sqrt(task.begin(team, product, squares));
    c.cosine = -1;
  }

  for (int step = 0; step < all.steps && task.stop == RUNNING; ++step) {
    const int parity = int64(task.iterations) % 2;
    Value *u = task.vector(parity), *next_u = task.vector(1 - parity);
    Value *w = task.vector(2 + parity), *next_w = task.vector(3 - parity);
    Value* z = JACOBI ? task.vector(4) : u;

    double alpha = 0;
    const Real normalise = 1 / c.beta, back = c.beta / c.last_beta;
    A.multiply(
        team, task.values, z, [=](Index i) { return Pair<Value, Value>{z[i], next_u[i]}; },
        [&](Index i, Pair<Value, Value> old, Value product) {
          const Value u_i = normalise * product - back * old.second;
          next_u[i] = u_i, alpha += real_dot(old.first, u_i);
        });
    alpha = team.sum(alpha) / c.beta;

    double squares = 0;
    const Real along = alpha / c.beta;
    team.for_each(A.n, [&](Index i) {
      const Value u_i = next_u[i] - along * u[i], z_i = task.precondition(i, u_i);
      next_u[i] = u_i, squares += real_dot(u_i, z_i);
      if (JACOBI) z[i] = z_i;
    });
    const double next_beta = sqrt(team.sum(squares));

    const double delta = c.cosine * c.delta_bar + c.sine * alpha, gamma_bar = c.sine * c.delta_bar - c.cosine * alpha;
    const double gamma = hypot(gamma_bar, next_beta), over_gamma = 1 / gamma;
    if (gamma == 0 || !isfinite(gamma)) {
      task.stop = BREAKDOWN;
      break;
    }
    const double cosine = gamma_bar * over_gamma, sine = next_beta * over_gamma;
    const Real of_v = over_gamma / c.beta, of_w = delta * over_gamma, of_older_w = c.epsilon * over_gamma;
    const Real phi = cosine * c.phi_bar, shrink = sine * sine, turn = cosine * c.phi_bar * over_gamma;
    c = {next_beta, c.beta, sine * c.phi_bar, cosine, sine, -c.cosine * next_beta, c.sine * next_beta};

    squares = 0;
    team.for_each(A.n, [&](Index i) {
      const Value w_i = of_v * task.precondition(i, u[i]) - of_w * w[i] - of_older_w * next_w[i];
      const Value x_i = x[i] + phi * w_i;
      if (JACOBI) {
        const Value r_i = shrink * r[i] - turn * next_u[i];
        r[i] = r_i, squares += real_dot(r_i, r_i);
      }
      next_w[i] = w_i, x[i] = x_i;
    });
    if constexpr (JACOBI) {
      task.count_step(team.sum(squares));
    } else {
      team.wait();
      task.count_step(c.phi_bar * c.phi_bar);
    }
  }
  task.suspend(team, c);
}
