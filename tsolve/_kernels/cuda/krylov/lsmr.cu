// LSMR with two barriers a step. _solvers/least_squares/lsmr.py derives the recurrence and its names.
//
// The vectors u and v are stored times their lengths beta and alpha, and w times rho, so that none takes a pass to be
// normalised. One thread of each block runs the scalar recurrence while the others start on the next product. So w, y
// and x lag a step behind, and are moved in the pass that overwrites v.
//
// Traffic for a step: both matrices, a read and a write of u, and the same of v, w, y and x. No values stay in
// shared memory, since that is taken from the L1 cache, which the gathers need. On an H100, keeping them there would save
// up to an eighth of a step on a grid, but add a third on a mesh that is numbered less regularly.
#include "storage.cuh"

// One of the two vectors of Golub and Kahan's process, with the stored rows of the product that gives it. The longer
// one has further elements, from the damp. Both are padded with zeros to that length, since sliced ELL fills a row
// with zeros on the diagonal.
struct Side {
  Matrix A;
  char* scratch;
  const Value* values;
  Value* vector;
  int64 length;

  int64 damped() const { return length - A.n; }

  void select(LaunchDescriptor launch, int64 padded_length) {
    launch.scratch = scratch;
    A.select(launch);
    values += A.first_value(launch.system()), vector += launch.task() * padded_length;
  }
};

// For each element i of `to`, call finish(i, fetch(i), that element of the product with `from`).
template <class Fetch, class Finish>
void multiply_damped(Team& team, const Side& to, const Side& from, const double* damp, Fetch fetch, Finish finish) {
  const Value *source = from.vector, *beside = source + from.A.n;
#if BALANCED
  source += to.A.member * (to.A.n - from.A.n);  // The storage counts a member's columns as if it were square.
#endif
  const bool is_beside = from.damped();
  multiply(team, to.A, to.values, source, fetch, [&](Index i, auto fetched, Value image) {
    finish(i, fetched, is_beside ? image + damp[i] * beside[i] : image);
  });
  team.for_each(to.damped(), [&](Index i) { finish(to.A.n + i, fetch(to.A.n + i), damp[i] * from.vector[i]); });
}

inline double inverse(double length) { return 1 / fmax(length, SHORTEST_VECTOR); }

// As `StoppingRule`.
struct Rule {
  double x_norm, b_norm, tolerance, depth, eps, negligible;

  bool is_met(double residual, double normal, double smallest, double largest) const {
    const double size = fmax(x_norm, largest > 0 ? b_norm / largest : 0);
    const double error = fmin(residual, normal / smallest) / smallest;
    const double backward_error = fmin(residual / size, normal / residual) / largest;
    const bool is_accurate = error <= tolerance * size && backward_error <= depth;
    return is_accurate || !(backward_error > eps) || smallest < negligible * largest;
  }
};

// A task's row of the table that the host reads.
struct Progress {
  double left, smallest, largest, is_stopped;
};

struct Iterates {
  Value v, w, y, x;
};

// The scalar recurrence. All is zero before the first launch.
struct Scalars {
  double is_begun, alpha, beta, rho_bar, phi_bar, theta, excess, normal, zz, zd, dd;
  double along, weight, normalise, back;  // Of the move that is still to be made.

  void begin(double first_beta, double first_alpha, const Rule& rule, Progress& progress) {
    is_begun = 1, beta = phi_bar = first_beta, alpha = rho_bar = first_alpha;
    normal = alpha * beta, normalise = inverse(alpha);
    progress.is_stopped = rule.is_met(beta, normal, progress.smallest, progress.largest);
  }

  __noinline__ void step(double next_beta, double next_alpha, const Rule& rule, Progress& progress) {
    beta = next_beta, alpha = next_alpha;
    const double rho = hypot(rho_bar, beta), cosine = rho_bar / rho, sine = beta / rho;
    zd *= theta / rho, dd = (1 + theta * theta * dd) / (rho * rho);
    const double half_gap = (zz - dd) / 2;
    zz = dd + half_gap + hypot(half_gap, zd);
    zd = zz * sinpi(atan2(zd, half_gap) * (0.5 / 3.141592653589793));

    const double phi = cosine * phi_bar;
    phi_bar *= sine, theta = sine * alpha, rho_bar = -cosine * alpha;
    const double kept = theta * fabs(phi) / hypot(theta * phi, normal);
    along = phi / rho, weight = kept * kept, normalise = inverse(alpha), back = theta / rho;

    excess = weight * weight * (excess + phi * phi), normal *= kept;
    progress.smallest = fmin(progress.smallest, rsqrt(zz)), progress.largest = fmax(progress.largest, hypot(rho, theta));
    const bool is_met = rule.is_met(sqrt(phi_bar * phi_bar + excess), normal, progress.smallest, progress.largest);
    progress.is_stopped = --progress.left == 0 || is_met;
  }

  Iterates moved(Iterates old) const {
    const Value y = old.y + along * old.w;
    return {old.v, normalise * old.v - back * old.w, y, y + weight * (old.x - y)};
  }
};

struct Arrays {
  int64 padded_length;
  const double* damps;
  Value *ws, *ys, *xs;
  const Rule* rules;
  Progress* table;
  Scalars* carried;
};

TEAM_KERNEL lsmr(LaunchDescriptor launch, Side of_u, Side of_v, Arrays all, int64 steps) {
  const int64 task = launch.task();
  if (all.table[task].is_stopped) return;
  __shared__ Progress progress;
  __shared__ Scalars c;
  if (threadIdx.x == 0) progress = all.table[task], c = all.carried[task];
  __syncthreads();

  Team team(launch);
  of_u.select(launch, all.padded_length), of_v.select(launch, all.padded_length);
  const double* damp = all.damps + launch.system() * (of_u.damped() + of_v.damped());
  Value *u = of_u.vector, *v = of_v.vector;
  Value *w = all.ws + task * of_v.length, *y = all.ys + task * of_v.length, *x = all.xs + task * of_v.length;
  const auto iterates = [=](Index i) { return Iterates{v[i], w[i], y[i], x[i]}; };
  double alpha = c.alpha, beta = c.beta;

  const auto next_u = [&] {
    const double gain = inverse(alpha), back = alpha * inverse(beta);
    double squares = 0;
    multiply_damped(team, of_u, of_v, damp, [=](Index i) { return u[i]; }, [&](Index i, Value old, Value image) {
      const Value u_i = u[i] = gain * image - back * old;
      squares += real_dot(u_i, u_i);
    });
    beta = sqrt(team.sum(squares));
  };
  const auto next_v = [&] {
    const double gain = inverse(beta), back = beta * inverse(alpha);
    double squares = 0;
    multiply_damped(team, of_v, of_u, damp, iterates, [&](Index i, Iterates old, Value image) {
      const Value v_i = v[i] = gain * image - back * old.v;
      const Iterates moved = c.moved(old);
      w[i] = moved.w, y[i] = moved.y, x[i] = moved.x, squares += real_dot(v_i, v_i);
    });
    alpha = sqrt(team.sum(squares));
  };

  // Step -1 starts the process. The barriers of each sum lie between the first thread's writes and the others' reads.
  for (int step = c.is_begun ? 0 : -1; step < steps; ++step) {
    if (step >= 0) {
      next_u();
    } else {
      double squares = 0;
      team.for_each(of_u.length, [&](Index i) { squares += real_dot(u[i], u[i]); });
      beta = sqrt(team.sum(squares));
    }
    if (progress.is_stopped) break;
    next_v();
    if (threadIdx.x) continue;
    step < 0 ? c.begin(beta, alpha, all.rules[task], progress) : c.step(beta, alpha, all.rules[task], progress);
  }

  __syncthreads();
  if (progress.is_stopped) team.for_each(of_v.length, [&](Index i) { x[i] = c.moved(iterates(i)).x; });
  if (team.leads()) all.table[task] = progress, all.carried[task] = c;
}

#if !BALANCED
// From row-major order.
TEAM_KERNEL put_in_slices(LaunchDescriptor launch, Matrix A, const Index* starts, const Value* values, Value* packed) {
  values += launch.system() * starts[A.n], packed += A.first_value(launch.system());
  const auto put = [=](int64 slot, Index, int64 entry) { packed[slot] = entry < 0 ? Value(0) : values[entry]; };
  A.for_each_slot(Team(launch), starts, put, [](Index) {});
}
#endif
