// MINRES with three barriers an iteration. _solvers/krylov/minres.py derives the recurrence and its names.
//
// Each new Lanczos vector u and direction w overwrites the one from two steps before. Without a preconditioner, z is
// u and the residual's norm is phi_bar, so neither z nor r is stored. Sweeps write each new z beside the last.
//
// Traffic for each row, unless the loop is resident: its entries, eight vector reads and four writes. Jacobi adds four
// reads and two writes.
#include "krylov.cuh"

constexpr bool PRECONDITIONED = JACOBI || SWEEPS;

struct Scalars {
  double beta, last_beta, phi_bar, cosine, sine, delta_bar, epsilon;
};

TEAM_KERNEL minres(LaunchDescriptor launch, Matrix A, Arrays<Real> all, Sweeps M, double* states) {
  LoopTeam team = all.team(launch, A);
  Task<Real> task(launch, team, A.n, all, states);
  if (!task.running()) return;
  const auto x = task.x;
  const Work r = team.vector(5);
  Scalars c = task.carried<Scalars>();
  if (task.is_new()) {
    Each<double> products{}, squares{};
    if constexpr (SWEEPS) M.apply(launch, team, task.b.data, team.vector(4).data);
    team.for_each(A.n, [&](Index i) {
      const Values u_i = task.b[i], z_i = SWEEPS ? team.vector(4)[i] : task.precondition(i, u_i);
      team.vector(0).put(i, u_i);
      for (int number = 1; number < 4; ++number) team.vector(number).put(i, {});
      if (PRECONDITIONED) team.vector(4).put(i, z_i), r.put(i, u_i);
      products = products + real_dot(u_i, z_i), squares = squares + real_dot(u_i, u_i);
    });
    c.beta = c.last_beta = c.phi_bar = sqrt(task.begin(team, products, squares));
    c.cosine = -1;
  }

  for (int step = 0; step < all.steps && task.running(); ++step) {
    const int parity = task.parity();
    const Work u = team.vector(parity), next_u = team.vector(1 - parity);
    const Work w = team.vector(2 + parity), next_w = team.vector(3 - parity);
    const Work z = PRECONDITIONED ? team.vector(4 + 2 * SWEEPS * parity) : u, next_z = team.vector(6 - 2 * parity);

    Each<double> products{};
    const auto normalise = spread<Real>(1 / c.beta), back = spread<Real>(c.beta / c.last_beta);
    team.multiply(
        z, [=](Index i) { return Pair<Values, Values>{z[i], next_u[i]}; },
        [&](Index i, Pair<Values, Values> old, Values product) {
          const Values u_i = normalise * product - back * old.second;
          next_u.put(i, u_i), products = products + real_dot(old.first, u_i);
        });
    const double alpha = team.sum(products) / c.beta;

    Each<double> squares{};
    const auto along = spread<Real>(alpha / c.beta);
    team.for_each(A.n, [&](Index i) {
      const Values u_i = next_u[i] - along * u[i], z_i = task.precondition(i, u_i);
      next_u.put(i, u_i), squares = squares + real_dot(u_i, z_i);
      if (JACOBI) z.put(i, z_i);
    });
    if constexpr (SWEEPS) {
      M.apply(launch, team, next_u.data, next_z.data);
      squares = {};
      team.for_each(A.n, [&](Index i) { squares = squares + real_dot(next_u[i], next_z[i]); });
    }
    team.announce(JACOBI ? z : next_u);
    const double next_beta = sqrt(team.sum(squares));

    const double delta = c.cosine * c.delta_bar + c.sine * alpha, gamma_bar = c.sine * c.delta_bar - c.cosine * alpha;
    const double gamma = hypot(gamma_bar, next_beta), over_gamma = 1 / gamma;
    task.stop_if(gamma == 0 || !isfinite(gamma), BREAKDOWN);
    const unsigned running = task.running();
    if (!running) break;
    const double cosine = gamma_bar * over_gamma, sine = next_beta * over_gamma;
    const auto of_v = spread<Real>(over_gamma / c.beta), of_w = spread<Real>(delta * over_gamma);
    const auto of_older_w = spread<Real>(c.epsilon * over_gamma), phi = spread<Real>(cosine * c.phi_bar);
    const auto shrink = spread<Real>(sine * sine), turn = spread<Real>(cosine * c.phi_bar * over_gamma);
    c = {next_beta, c.beta, sine * c.phi_bar, cosine, sine, -c.cosine * next_beta, c.sine * next_beta};

    squares = {};
    team.for_each(A.n, [&](Index i) {
      const Values w_i = of_v * (SWEEPS ? z[i] : task.precondition(i, u[i])) - of_w * w[i] - of_older_w * next_w[i];
      const Values x_i = x[i] + phi * w_i;
      if (PRECONDITIONED) {
        const Values r_i = shrink * r[i] - turn * next_u[i];
        r.put(i, r_i), squares = squares + real_dot(r_i, r_i);
      }
      next_w.put(i, w_i), x.put(i, x_i, running);
    });
    if constexpr (PRECONDITIONED) {
      task.count_step(team.sum(squares));
    } else {
      team.wait();
      task.count_step(c.phi_bar * c.phi_bar);
    }
  }
  task.suspend(team, c);
}
