// Restarted GMRES, preconditioned on the right. A launch takes whole cycles.
//
// A new vector is orthogonalised against a group of the basis at a time, since a group's overlaps share a barrier.
// That loses orthogonality as the residual falls, so from then on it is done twice.
//
// Traffic for each row in step j: its entries, and about 2.5 j vector reads and writes.
#include "krylov.cuh"

constexpr int GROUP_SIZE = 32 / sizeof(Wide);

// A second pass is made once a cycle's residual, or a vector in its first pass, has shrunk to this share.
constexpr double SHRUNK = 0.05;

struct Overlaps {
  Wide at[GROUP_SIZE];
  friend Overlaps operator+(Overlaps a, Overlaps b) {
    for (int k = 0; k < GROUP_SIZE; ++k) a.at[k] = a.at[k] + b.at[k];
    return a;
  }
};

// The Hessenberg matrix, turned into a triangle as it grows. The team's leader alone writes to it.
struct Projection {
  Wide* data;
  int64 restart;

  Wide* column(int64 j) const { return data + j * (restart + 1); }
  Wide* projected() const { return column(restart + 2); }

  // Apply the Givens rotations to column j. Returns the residual's norm, or NaN on breakdown.
  double rotate(int j, double below) const {
    Wide *h = column(j), *cosines = column(restart), *sines = column(restart + 1), *g = projected();
    Wide upper = h[0];
#pragma unroll 4
    for (int k = 0; k < j; ++k) {
      const Wide lower = h[k + 1], cosine = cosines[k], sine = sines[k];
      h[k] = conjugate(cosine) * upper + sine * lower, upper = cosine * lower - sine * upper;
    }
    const double radius = hypot(modulus(upper), below);
    const Wide cosine = upper / radius, sine = below / radius, rest = g[j];
    cosines[j] = cosine, sines[j] = sine, h[j] = radius;
    g[j] = conjugate(cosine) * rest, g[j + 1] = Wide(0) - sine * rest;
    return modulus(sine * rest) * (radius / radius);
  }

  // By one warp.
  void solve(int length) const {
    Wide* weights = projected();
    for (int j = length - 1; j >= 0; --j) {
      const Wide weight = weights[j] / column(j)[j];
      __syncwarp();
      for (int k = lane(); k <= j; k += WARP) weights[k] = k < j ? weights[k] - column(j)[k] * weight : weight;
      __syncwarp();
    }
  }
};

// One pass over the first `count` vectors of the basis. Each round subtracts one group, and meanwhile finds the
// overlaps with the next. Returns the squares of what is left of w and of what was taken, and adds to the column.
inline Pair<double, double> orthogonalise(Team& team, Index n, const Value* basis, int count, Value* w, Wide* column) {
  Value last[GROUP_SIZE] = {};
  double taken = 0;
  for (int first = 0;; first += GROUP_SIZE) {
    const bool is_done = first >= count;
    Overlaps overlaps{};
    team.for_each(n, [&](Index i) {
      Value w_i = w[i], next[GROUP_SIZE];
#pragma unroll
      for (int k = 0; k < GROUP_SIZE; ++k) {
        if (first && first - GROUP_SIZE + k < count) w_i = w_i - last[k] * basis[int64(first - GROUP_SIZE + k) * n + i];
        next[k] = first + k < count ? basis[int64(first + k) * n + i] : Value(0);
      }
      if (first) w[i] = w_i;
#pragma unroll
      for (int k = 0; k < GROUP_SIZE; ++k) overlaps.at[k] = overlaps.at[k] + dot(is_done ? w_i : next[k], w_i);
    });
    overlaps = team.sum(overlaps);
    if (is_done) return {real_part(overlaps.at[0]), taken};
#pragma unroll
    for (int k = 0; k < GROUP_SIZE; ++k) {
      last[k] = Value(overlaps.at[k]), taken += real_dot(overlaps.at[k], overlaps.at[k]);
      if (team.leads() && first + k < count) column[first + k] = column[first + k] + overlaps.at[k];
    }
  }
}

TEAM_KERNEL gmres(LaunchDescriptor launch, Matrix A, Arrays<Value> all, Sweeps M, double* states) {
  static_assert(COLUMN_BLOCK == 1);
  LoopTeam team = all.team(launch, A);
  Task<Value> task(launch, team, A.n, all, states);
  if (!task.running()) return;
  const int restart = all.work_vectors - 3;
  const Index n = A.n;
  Value *basis = team.vector(0).data, *r = basis + int64(restart) * n, *w = r + n, *z = w + n, *x = task.x.data;
  const Projection small{all.projections + launch.task() * (restart + 3) * (restart + 1), restart};
  const auto nothing = [](Index) { return Nothing(); };

  const bool is_new = task.is_new();
  Each<double> terms{};
  team.for_each(n, [&](Index i) {
    if (is_new) r[i] = task.b.data[i];
    terms.at[0] += real_dot(r[i], r[i]);
  });
  double squares = is_new ? task.begin(team, terms, terms) : team.sum(terms);

  for (const double last_iteration = task.iterations + all.steps; task.running() && task.iterations < last_iteration;) {
    const double r_norm = sqrt(squares);
    double size = r_norm, reached = r_norm;
    int length = 0;
    if (team.leads()) small.projected()[0] = r_norm;
    while (length < restart && task.running()) {
      Value *v = basis + int64(length) * n, *newest = length ? w : r;
      const Real normalise = 1 / size;
      team.for_each(n, [&](Index i) {
        const Value v_i = normalise * newest[i];
        v[i] = v_i;
        if (JACOBI) z[i] = task.inverse_diagonal[i] * v_i;
      });
      if constexpr (SWEEPS) M.apply(launch, team, v, z);
      else team.wait();
      team.multiply(JACOBI || SWEEPS ? z : v, nothing, [&](Index i, Nothing, Value w_i) { w[i] = w_i; });
      for (int k = 0; team.leads() && k <= length; ++k) small.column(length)[k] = Wide(0);
      team.wait();

      for (int pass = 0; pass < 2; ++pass) {
        const auto [left, taken] = orthogonalise(team, n, basis, length + 1, w, small.column(length));
        size = sqrt(left);
        if (left > SHRUNK * SHRUNK * taken && reached > SHRUNK * r_norm) break;
      }
      reached = team.sum(team.leads() ? small.rotate(length, size) : 0.0);
      task.stop_if(isnan(reached), BREAKDOWN);
      length += task.running();
      task.count_step(reached * reached);
    }
    if (length == 0) break;

    if (team.warp() == 0) small.solve(length);
    team.wait();
    team.for_each(n, [&](Index i) {
      Value sum(0);
#pragma unroll 4
      for (int k = 0; k < length; ++k) sum = sum + Value(small.projected()[k]) * basis[int64(k) * n + i];
      (SWEEPS ? w : z)[i] = JACOBI ? task.inverse_diagonal[i] * sum : sum;
    });
    if constexpr (SWEEPS) M.apply(launch, team, w, z);
    else team.wait();
    double next_squares = 0;
    team.multiply(
        z, [=](Index i) { return Pair<Value, Value>{r[i], x[i] + z[i]}; },
        [&](Index i, Pair<Value, Value> own, Value product) {
          const Value r_i = own.first - product;
          r[i] = r_i, x[i] = own.second, next_squares += real_dot(r_i, r_i);
        });
    next_squares = team.sum(next_squares);
    task.stop_if(!(0 < next_squares && next_squares < STAGNATION * STAGNATION * squares), STAGNATED);
    squares = next_squares;
  }
  task.suspend(team, squares);
}
