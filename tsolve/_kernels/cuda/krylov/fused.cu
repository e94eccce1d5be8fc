// The passes over the vectors that come between a Krylov method's products, where the host calls for those.
// _solvers/krylov/ gives the recurrences and the order of the passes.
//
// A launch costs the host more than a pass costs the device, so one launch runs all the passes up to the next product.
// A thread has the same rows in each, and its own copy of the scalars. So the sums are the only barriers.
#include "team.cuh"

// Slots of the sums. The first is two doubles wide, to hold a complex number.
enum { PRODUCT = 0, SQUARES = 2, R_SQUARES, R_PRODUCT };

// Slots of the state, of which BiCGSTAB's are two doubles wide.
enum { RHO = CARRIED, CURVATURE, ALPHA, OMEGA = ALPHA + 2 };
enum { BETA = CARRIED, LAST_BETA, PHI_BAR, COSINE, SINE, DELTA_BAR, NEXT_EPSILON, DIAGONAL };

inline Wide wide_at(const double& slot) {
  Wide number;
  memcpy(&number, &slot, sizeof number);
  return number;
}

inline void put_wide(double& slot, Wide number) { memcpy(&slot, &number, sizeof number); }

inline Wide quotient(Wide a, Wide b) { return b == Wide(0) ? b : a / b; }

// It counts its barriers on from the last launch, so that its buffer need not be cleared in between.
class ResumedTeam : public Team {
 public:
  explicit ResumedTeam(const LaunchDescriptor& launch) : Team(launch) { barriers_ = first_ = *saved(); }

  // True for one thread, once the whole team has read what the last launch left.
  bool suspend() {
    if (barriers_ == first_) wait();
    if (leads()) *saved() = barriers_;
    return leads();
  }

 private:
  unsigned* saved() const { return reinterpret_cast<unsigned*>(buffer_) + 1; }
  unsigned first_;
};

using In = const Value*;
using InOut = Value*;

// One thread's part in the passes over one task.
struct Passes {
  ResumedTeam team;
  int64 n;
  double state[STATE_WIDTH], sums[SUMS_WIDTH];

  bool is_running() const { return state[STATUS] == RUNNING; }

  void stop_if(bool condition, int reason) {
    if (is_running() && condition) state[STATUS] = reason;
  }

  // Count a step that has left a residual with this sum of squares.
  void count_step(double squares) {
    state[ESTIMATE] = squares / state[FIRST_SQUARES];
    stop_if(state[ESTIMATE] <= state[TOLERANCE], CONVERGED);
    stop_if(!(EPSILON * EPSILON * state[ESTIMATE] < 1), BREAKDOWN);
    stop_if(++state[ITERATIONS] >= state[BUDGET], ITERATION_LIMIT);
  }

  void leave_sums(Wide product, double squares) { put_wide(sums[PRODUCT], product), sums[SQUARES] = squares; }

  // Call visit(i, row) for each of this thread's rows, where row.at holds the vectors' elements from before the pass.
  template <class Visit, class... Vectors>
  void for_rows(Visit visit, Vectors... vectors) const {
    using Row = Each<Value, sizeof...(vectors)>;
    team.for_each<sizeof(Row) <= 32 ? 2 : 1>(n, [=](Index i) { return Row{vectors[i]...}; }, visit);
  }

  void copy(In source, InOut target) const {
    for_rows([=](Index i, auto row) { target[i] = row.at[0]; }, source);
  }

  // a^H b and a^H a.
  void inner_products(In a, In b) {
    Pair<Wide, double> terms{};
    for_rows(
        [&](Index, auto row) {
          const auto [a_i, b_i] = row.at;
          terms = terms + Pair<Wide, double>{dot(a_i, b_i), real_dot(a_i, a_i)};
        },
        a, b);
    terms = team.sum(terms);
    leave_sums(terms.first, terms.second);
  }

  // p = z + beta p, from r^H z and r^H r. The first time, p is zero.
  void cg_direction(In z, InOut p) {
    const bool is_first = state[CURVATURE] == 0;
    const Real beta = is_first ? 0 : sums[PRODUCT] / state[RHO];
    for_rows([=](Index i, auto row) { p[i] = row.at[0] + beta * row.at[1]; }, z, p);
    state[RHO] = sums[PRODUCT];
    if (is_first) state[FIRST_SQUARES] = sums[SQUARES];
    else count_step(sums[SQUARES]);
  }

  // Move x along p and r along s = A p, from p^H s. It leaves the inner products of r with itself.
  void cg_step(In p, In s, InOut x, InOut r) {
    const double curvature = sums[PRODUCT];
    const Real alpha = state[RHO] / curvature;
    stop_if(curvature == 0 || curvature * state[CURVATURE] < 0, NOT_POSITIVE_DEFINITE);
    stop_if(!isfinite(alpha), BREAKDOWN);
    if (!is_running()) return;
    double squares = 0;
    for_rows(
        [&](Index i, auto row) {
          const auto [p_i, s_i, x_i, r_i] = row.at;
          const Value next_r = r[i] = r_i - alpha * s_i;
          x[i] = x_i + alpha * p_i, squares += real_dot(next_r, next_r);
        },
        p, s, x, r);
    squares = team.sum(squares);
    state[CURVATURE] = curvature, leave_sums(squares, squares);
  }

  // p = r + beta (p - omega v), from the inner products of r with the shadow and itself. The first time, p is zero.
  void bicgstab_direction(In r, In v, InOut p) {
    const Wide rho = conjugate(wide_at(sums[PRODUCT])), alpha = wide_at(state[ALPHA]), wide_omega = wide_at(state[OMEGA]);
    const Value omega(wide_omega), beta(quotient(rho, wide_at(state[RHO])) * quotient(alpha, wide_omega));
    for_rows(
        [=](Index i, auto row) {
          const auto [r_i, v_i, p_i] = row.at;
          p[i] = r_i + beta * (p_i - omega * v_i);
        },
        r, v, p);
    put_wide(state[RHO], rho);
    if (alpha == Wide(0)) state[FIRST_SQUARES] = sums[SQUARES];
    else count_step(sums[SQUARES]), stop_if(omega == Value(0), BREAKDOWN);
  }

  // Move x along y and r along v = A y, from the shadow's inner product with v.
  void bicgstab_first_half(In y, In v, InOut x, InOut r) {
    const Value alpha(quotient(wide_at(state[RHO]), wide_at(sums[PRODUCT])));
    stop_if(alpha == Value(0) || !is_finite(alpha), BREAKDOWN);
    if (!is_running()) return;
    for_rows(
        [=](Index i, auto row) {
          const auto [y_i, v_i, x_i, r_i] = row.at;
          x[i] = x_i + alpha * y_i, r[i] = r_i - alpha * v_i;
        },
        y, v, x, r);
    put_wide(state[ALPHA], widen(alpha));
  }

  // Move x along z and r along t = A z, from t^H r and t^H t. It leaves what the next direction needs.
  void bicgstab_second_half(In z, In t, In shadow, InOut x, InOut r) {
    const Value omega(sums[SQUARES] > 0 ? wide_at(sums[PRODUCT]) / sums[SQUARES] : Wide(0));
    Pair<Wide, double> terms{};
    for_rows(
        [&](Index i, auto row) {
          const auto [z_i, t_i, shadow_i, x_i, r_i] = row.at;
          const Value next_r = r[i] = r_i - omega * t_i;
          x[i] = x_i + omega * z_i, terms = terms + Pair<Wide, double>{dot(next_r, shadow_i), real_dot(next_r, next_r)};
        },
        z, t, shadow, x, r);
    terms = team.sum(terms);
    put_wide(state[OMEGA], widen(omega)), leave_sums(terms.first, terms.second);
  }

  // v = z / beta, from r^H z and r^H r.
  void minres_start(In z, InOut v) {
    const double beta = sqrt(sums[PRODUCT]);
    stop_if(!(beta > 0), BREAKDOWN);
    if (!is_running()) return;
    const Real normalise = 1 / beta;
    for_rows([=](Index i, auto row) { v[i] = normalise * row.at[0]; }, z);
    state[FIRST_SQUARES] = sums[SQUARES], state[COSINE] = -1, state[BETA] = state[LAST_BETA] = state[PHI_BAR] = beta;
  }

  // Overwrite the last u with what A v has beyond it. It leaves the inner product of v with that, which is alpha.
  void minres_recur(In v, In image, InOut u) {
    const Real back = state[BETA] / state[LAST_BETA];
    double alpha = 0;
    for_rows(
        [&](Index i, auto row) {
          const auto [v_i, image_i, u_i] = row.at;
          alpha += real_dot(v_i, u[i] = image_i - back * u_i);
        },
        v, image, u);
    leave_sums(team.sum(alpha), 0);
  }

  // Finish the next u, from alpha. It leaves the inner products of that with itself, and those of r.
  void minres_orthogonalise(In u, In r, InOut next_u) {
    const Real along = (state[DIAGONAL] = sums[PRODUCT]) / state[BETA];
    Doubles<3> terms{};
    for_rows(
        [&](Index i, auto row) {
          const auto [u_i, r_i, begun] = row.at;
          const Value next = next_u[i] = begun - along * u_i;
          terms = terms + Doubles<3>{real_dot(next, next), real_dot(r_i, r_i), real_dot(r_i, next)};
        },
        u, r, next_u);
    terms = team.sum(terms);
    leave_sums(terms.at[0], terms.at[0]), sums[R_SQUARES] = terms.at[1], sums[R_PRODUCT] = terms.at[2];
  }

  // From the next u and z, and the inner products of u, z and r: the next w in place of the last, x, r and v.
  void minres_reflect(In u, In z, InOut v, In w, InOut last_w, InOut x, InOut r) {
    const double alpha = state[DIAGONAL], beta = sqrt(sums[PRODUCT]), cosine = state[COSINE], sine = state[SINE];
    const double delta = cosine * state[DELTA_BAR] + sine * alpha, gamma_bar = sine * state[DELTA_BAR] - cosine * alpha;
    const double gamma = hypot(gamma_bar, beta), over_gamma = 1 / gamma;
    stop_if(gamma == 0 || !isfinite(gamma), BREAKDOWN);
    if (!is_running()) return;
    state[COSINE] = gamma_bar * over_gamma, state[SINE] = beta * over_gamma;
    const double phi = state[COSINE] * state[PHI_BAR], of_r = state[SINE] * state[SINE], of_u = phi * over_gamma;

    const Real of_v = over_gamma, of_w = delta * over_gamma, of_last_w = state[NEXT_EPSILON] * over_gamma;
    const Real normalise = beta > 0 ? 1 / beta : 0, step = phi, shrink = of_r, turn = of_u;
    for_rows(
        [=](Index i, auto row) {
          const auto [u_i, z_i, v_i, w_i, last_w_i, x_i, r_i] = row.at;
          const Value next_w = last_w[i] = of_v * v_i - of_w * w_i - of_last_w * last_w_i;
          x[i] = x_i + step * next_w, r[i] = shrink * r_i - turn * u_i, v[i] = normalise * z_i;
        },
        u, z, v, w, last_w, x, r);
    state[NEXT_EPSILON] = sine * beta, state[DELTA_BAR] = -cosine * beta, state[PHI_BAR] *= state[SINE];
    state[LAST_BETA] = state[BETA], state[BETA] = beta;
    count_step(fabs(of_r * of_r * sums[R_SQUARES] - 2 * of_r * of_u * sums[R_PRODUCT] + of_u * of_u * sums[SQUARES]));
  }
};

// A `Pass` of interface.py, with its vectors.
struct Call {
  int64 pass;
  Value* vectors[7];
};

struct Calls {
  int64 count;
  Call at[MOST_PASSES];
};

TEAM_KERNEL passes(LaunchDescriptor launch, int64 n, double* states, double* sums, const __grid_constant__ Calls calls) {
  Passes run{ResumedTeam(launch), n};
  states += launch.task() * STATE_WIDTH, sums += launch.task() * SUMS_WIDTH;
  for (int slot = 0; slot < STATE_WIDTH; ++slot) run.state[slot] = states[slot];
  for (int slot = 0; slot < SUMS_WIDTH; ++slot) run.sums[slot] = sums[slot];

  for (const Call* call = calls.at; call < calls.at + calls.count; ++call) {
    const auto v = [&](int place) { return call->vectors[place] + launch.task() * n; };
    // A task that has stopped is left as it is, but the functions of the user's still get its vectors.
    if (call->pass == COPY) run.copy(v(0), v(1));
    if (!run.is_running()) continue;
    switch (call->pass) {
      case INNER_PRODUCTS: run.inner_products(v(0), v(1)); break;
      case CG_DIRECTION: run.cg_direction(v(0), v(1)); break;
      case CG_STEP: run.cg_step(v(0), v(1), v(2), v(3)); break;
      case BICGSTAB_DIRECTION: run.bicgstab_direction(v(0), v(1), v(2)); break;
      case BICGSTAB_FIRST_HALF: run.bicgstab_first_half(v(0), v(1), v(2), v(3)); break;
      case BICGSTAB_SECOND_HALF: run.bicgstab_second_half(v(0), v(1), v(2), v(3), v(4)); break;
      case MINRES_START: run.minres_start(v(0), v(1)); break;
      case MINRES_RECUR: run.minres_recur(v(0), v(1), v(2)); break;
      case MINRES_ORTHOGONALISE: run.minres_orthogonalise(v(0), v(1), v(2)); break;
      case MINRES_REFLECT: run.minres_reflect(v(0), v(1), v(2), v(3), v(4), v(5), v(6)); break;
    }
  }

  if (!run.team.suspend()) return;
  for (int slot = 0; slot < STATE_WIDTH; ++slot) states[slot] = run.state[slot];
  for (int slot = 0; slot < SUMS_WIDTH; ++slot) sums[slot] = run.sums[slot];
}
