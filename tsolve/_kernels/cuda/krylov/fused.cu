// The passes over the vectors that come between a Krylov method's products, where the host calls for those.
// _solvers/krylov/ gives the recurrences and the order of the passes.
//
// No block waits for another. Each reads its task's state and sums, works on its share of the rows, and leaves its
// partial sums. The block that ends last adds those up in a fixed order, and alone writes to the two tables.
#include "flat.cuh"

// Slots of the sums. The first is two doubles wide, to hold a complex number.
enum { PRODUCT = 0, SQUARES = 2, R_SQUARES, R_PRODUCT };

// Slots of the state, of which BiCGSTAB's are two doubles wide.
enum { RHO = CARRIED, CURVATURE, ALPHA, OMEGA = ALPHA + 2 };
enum { BETA = CARRIED, LAST_BETA, PHI_BAR, COSINE, SINE, DELTA_BAR, EPSILON_ABOVE, DIAGONAL };

// A row of the sums is not aligned for a complex number.
inline Wide wide_at(const double* slot) {
  Wide number;
  memcpy(&number, slot, sizeof number);
  return number;
}

inline void put_wide(double* slot, Wide number) { memcpy(slot, &number, sizeof number); }

inline Wide quotient(Wide a, Wide b) { return b == Wide(0) ? b : a / b; }

struct Tables {
  int64 n;
  double *states, *sums;
  unsigned* arrivals;  // One for each task, which is zero between launches.
  char* partial_sums;  // MAX_SUM_BYTES for each block.
};

template <int COUNT>
struct Vectors {
  Value* at[COUNT];
};

// One thread's part in a pass over one task.
class Pass {
 public:
  double *const state, *const sums;

  Pass(Flat flat, const Tables& all)
      : state(all.states + flat.system() * STATE_WIDTH),
        sums(all.sums + flat.system() * SUMS_WIDTH),
        flat_(flat),
        all_(all),
        stop_(state[STATUS]) {}

  bool has_stopped() const { return stop_ != RUNNING; }

  void stop_if(bool condition, int reason) {
    if (stop_ == RUNNING && condition) stop_ = reason;
  }

  template <int COUNT>
  Vectors<COUNT> own(Vectors<COUNT> vectors) const {
    for (Value*& vector : vectors.at) vector += flat_.system() * all_.n;
    return vectors;
  }

  // This thread's rows are those from `first` to `end` in steps of `stride`. A task that has stopped has none.
  int64 first() const { return flat_.thread(); }
  int64 end() const { return has_stopped() ? 0 : all_.n; }
  int64 stride() const { return flat_.blocks_per_system * FLAT_THREADS; }

  // True in one thread of the task, once all its blocks have come here. That thread may then write to the tables.
  bool is_last() const { return is_last_block() && threadIdx.x == 0; }

  // The same, and in that thread the terms become their sum over the task.
  template <class T>
  bool is_last(T& terms) const {
    static_assert(sizeof(T) <= MAX_SUM_BYTES);
    const int64 blocks = flat_.blocks_per_system;
    T* of_block = reinterpret_cast<T*>(all_.partial_sums + flat_.system() * blocks * MAX_SUM_BYTES);
    terms = sum_in_block(terms);
    if (threadIdx.x == 0) of_block[blockIdx.x % blocks] = terms;
    if (!is_last_block()) return false;
    terms = {};
    for (int block = threadIdx.x; block < blocks; block += FLAT_THREADS) terms = terms + of_block[block];
    terms = sum_in_block(terms);
    return threadIdx.x == 0;
  }

  void leave_sums(Wide product, double squares) const { put_wide(sums + PRODUCT, product), sums[SQUARES] = squares; }

  // Count a step that has left a residual with this sum of squares.
  void count_step(double squares) {
    if (has_stopped()) return;
    const double estimate = state[ESTIMATE] = squares / state[FIRST_SQUARES];
    stop_if(estimate <= state[TOLERANCE], CONVERGED);
    stop_if(!(EPSILON * EPSILON * estimate < 1), BREAKDOWN);
    stop_if(++state[ITERATIONS] >= state[BUDGET], ITERATION_LIMIT);
  }

  void save_status() const { state[STATUS] = stop_; }

 private:
  // The fences order the block's partial sum before its arrival, and the last arrival before the reads of those sums.
  bool is_last_block() const {
    __syncthreads();
    bool is_last = false;
    if (threadIdx.x == 0) {
      const unsigned others = flat_.blocks_per_system - 1;
      __threadfence();
      is_last = atomicInc(all_.arrivals + flat_.system(), others) == others;
      __threadfence();
    }
    return __syncthreads_or(is_last);
  }

  // Only the first thread's result counts.
  template <class T>
  static T sum_in_block(T terms) {
    constexpr int WARPS = FLAT_THREADS / WARP;
    __shared__ T of_warp[WARPS];
    terms = warp_sum(terms);
    if (lane() == 0) of_warp[threadIdx.x / WARP] = terms;
    __syncthreads();
    return warp_sum(of_warp[lane() % WARPS], WARPS);
  }

  const Flat flat_;
  const Tables& all_;
  int stop_;
};

// a^H b and a^H a.
FLAT_KERNEL inner_products(Flat flat, Tables all, Vectors<2> vectors) {
  const Pass pass(flat, all);
  if (pass.has_stopped()) return;
  const auto [a, b] = pass.own(vectors).at;
  Pair<Wide, double> sums{};
  for (int64 i = pass.first(); i < pass.end(); i += pass.stride()) {
    sums = sums + Pair<Wide, double>{dot(a[i], b[i]), real_dot(a[i], a[i])};
  }
  if (pass.is_last(sums)) pass.leave_sums(sums.first, sums.second);
}

// p = z + beta p, from r^H z and r^H r. The first time, p is zero.
FLAT_KERNEL cg_direction(Flat flat, Tables all, Vectors<2> vectors) {
  Pass pass(flat, all);
  if (pass.has_stopped()) return;
  const auto [z, p] = pass.own(vectors).at;
  const bool is_first = pass.state[CURVATURE] == 0;
  const double rho = pass.sums[PRODUCT];
  const Real beta = is_first ? 0 : rho / pass.state[RHO];
  for (int64 i = pass.first(); i < pass.end(); i += pass.stride()) p[i] = z[i] + beta * p[i];
  if (!pass.is_last()) return;
  pass.state[RHO] = rho;
  if (is_first) pass.state[FIRST_SQUARES] = pass.sums[SQUARES];
  else pass.count_step(pass.sums[SQUARES]), pass.save_status();
}

// Move x along p and r along s = A p, from p^H s. It leaves the inner products of r with itself.
FLAT_KERNEL cg_step(Flat flat, Tables all, Vectors<4> vectors) {
  Pass pass(flat, all);
  if (pass.has_stopped()) return;
  const auto [p, s, x, r] = pass.own(vectors).at;
  const double curvature = pass.sums[PRODUCT];
  const Real alpha = pass.state[RHO] / curvature;
  pass.stop_if(curvature == 0 || curvature * pass.state[CURVATURE] < 0, NOT_POSITIVE_DEFINITE);
  pass.stop_if(!isfinite(alpha), BREAKDOWN);
  double squares = 0;
  for (int64 i = pass.first(); i < pass.end(); i += pass.stride()) {
    const Value x_i = x[i] + alpha * p[i], r_i = r[i] - alpha * s[i];
    x[i] = x_i, r[i] = r_i, squares += real_dot(r_i, r_i);
  }
  if (!pass.is_last(squares)) return;
  pass.state[CURVATURE] = curvature;
  pass.leave_sums(squares, squares), pass.save_status();
}

// p = r + beta (p - omega v), from the inner products of r with the shadow and itself. The first time, p is zero.
FLAT_KERNEL bicgstab_direction(Flat flat, Tables all, Vectors<3> vectors) {
  Pass pass(flat, all);
  if (pass.has_stopped()) return;
  const auto [r, v, p] = pass.own(vectors).at;
  const Wide rho = conjugate(wide_at(pass.sums + PRODUCT)), alpha = wide_at(pass.state + ALPHA);
  const Value omega(wide_at(pass.state + OMEGA));
  const Value beta(quotient(rho, wide_at(pass.state + RHO)) * quotient(alpha, widen(omega)));
  for (int64 i = pass.first(); i < pass.end(); i += pass.stride()) p[i] = r[i] + beta * (p[i] - omega * v[i]);
  if (!pass.is_last()) return;
  put_wide(pass.state + RHO, rho);
  if (alpha == Wide(0)) pass.state[FIRST_SQUARES] = pass.sums[SQUARES];
  else pass.count_step(pass.sums[SQUARES]), pass.stop_if(omega == Value(0), BREAKDOWN), pass.save_status();
}

// Move x along y and r along v = A y, from the shadow's inner product with v.
FLAT_KERNEL bicgstab_first_half(Flat flat, Tables all, Vectors<4> vectors) {
  Pass pass(flat, all);
  if (pass.has_stopped()) return;
  const auto [y, v, x, r] = pass.own(vectors).at;
  const Value alpha(quotient(wide_at(pass.state + RHO), wide_at(pass.sums + PRODUCT)));
  pass.stop_if(alpha == Value(0) || !is_finite(alpha), BREAKDOWN);
  for (int64 i = pass.first(); i < pass.end(); i += pass.stride()) {
    const Value x_i = x[i] + alpha * y[i], r_i = r[i] - alpha * v[i];
    x[i] = x_i, r[i] = r_i;
  }
  if (pass.is_last()) put_wide(pass.state + ALPHA, widen(alpha)), pass.save_status();
}

// Move x along z and r along t = A z, from t^H r and t^H t. It leaves what the next direction needs.
FLAT_KERNEL bicgstab_second_half(Flat flat, Tables all, Vectors<5> vectors) {
  const Pass pass(flat, all);
  if (pass.has_stopped()) return;
  const auto [z, t, shadow, x, r] = pass.own(vectors).at;
  const Value omega(pass.sums[SQUARES] > 0 ? wide_at(pass.sums + PRODUCT) / pass.sums[SQUARES] : Wide(0));
  Pair<Wide, double> sums{};
  for (int64 i = pass.first(); i < pass.end(); i += pass.stride()) {
    const Value x_i = x[i] + omega * z[i], r_i = r[i] - omega * t[i];
    sums = sums + Pair<Wide, double>{dot(r_i, shadow[i]), real_dot(r_i, r_i)};
    x[i] = x_i, r[i] = r_i;
  }
  if (pass.is_last(sums)) pass.leave_sums(sums.first, sums.second), put_wide(pass.state + OMEGA, widen(omega));
}

// v = z / beta, from r^H z and r^H r.
FLAT_KERNEL minres_start(Flat flat, Tables all, Vectors<2> vectors) {
  Pass pass(flat, all);
  if (pass.has_stopped()) return;
  const auto [z, v] = pass.own(vectors).at;
  const double beta = sqrt(pass.sums[PRODUCT]);
  const Real normalise = 1 / beta;
  pass.stop_if(!(beta > 0), BREAKDOWN);
  for (int64 i = pass.first(); i < pass.end(); i += pass.stride()) v[i] = normalise * z[i];
  if (!pass.is_last()) return;
  double* c = pass.state;
  c[FIRST_SQUARES] = pass.sums[SQUARES], c[COSINE] = -1, c[BETA] = c[LAST_BETA] = c[PHI_BAR] = beta;
  pass.save_status();
}

// Overwrite the last u with what A v has beyond it. It leaves the inner product of v with that, which is alpha.
FLAT_KERNEL minres_recur(Flat flat, Tables all, Vectors<3> vectors) {
  const Pass pass(flat, all);
  if (pass.has_stopped()) return;
  const auto [v, image, u] = pass.own(vectors).at;
  const Real back = pass.state[BETA] / pass.state[LAST_BETA];
  double alpha = 0;
  for (int64 i = pass.first(); i < pass.end(); i += pass.stride()) {
    const Value u_i = image[i] - back * u[i];
    alpha += real_dot(v[i], u_i), u[i] = u_i;
  }
  if (pass.is_last(alpha)) pass.leave_sums(alpha, 0);
}

// Finish the next u, from alpha. It leaves the inner products of that with itself, and those of r.
FLAT_KERNEL minres_orthogonalise(Flat flat, Tables all, Vectors<3> vectors) {
  const Pass pass(flat, all);
  if (pass.has_stopped()) return;
  const auto [u, r, next_u] = pass.own(vectors).at;
  const double alpha = pass.sums[PRODUCT];
  const Real along = alpha / pass.state[BETA];
  Doubles<3> sums{};
  for (int64 i = pass.first(); i < pass.end(); i += pass.stride()) {
    const Value u_i = next_u[i] - along * u[i], r_i = r[i];
    next_u[i] = u_i, sums = sums + Doubles<3>{real_dot(u_i, u_i), real_dot(r_i, r_i), real_dot(r_i, u_i)};
  }
  if (!pass.is_last(sums)) return;
  pass.leave_sums(sums.at[0], sums.at[0]);
  pass.state[DIAGONAL] = alpha, pass.sums[R_SQUARES] = sums.at[1], pass.sums[R_PRODUCT] = sums.at[2];
}

// From the next u and z, and the inner products of u, z and r: the next w in place of the last, x, r and v.
FLAT_KERNEL minres_reflect(Flat flat, Tables all, Vectors<7> vectors) {
  Pass pass(flat, all);
  if (pass.has_stopped()) return;
  const auto [u, z, v, w, last_w, x, r] = pass.own(vectors).at;
  double *c = pass.state, *sums = pass.sums;
  const double alpha = c[DIAGONAL], beta = sqrt(sums[PRODUCT]), cosine = c[COSINE], sine = c[SINE];
  const double delta = cosine * c[DELTA_BAR] + sine * alpha, gamma_bar = sine * c[DELTA_BAR] - cosine * alpha;
  const double gamma = hypot(gamma_bar, beta), over_gamma = 1 / gamma;
  pass.stop_if(gamma == 0 || !isfinite(gamma), BREAKDOWN);
  const double next_cosine = gamma_bar * over_gamma, next_sine = beta * over_gamma, phi = next_cosine * c[PHI_BAR];
  const double of_r = next_sine * next_sine, of_u = phi * over_gamma;

  const Real of_v = over_gamma, of_w = delta * over_gamma, of_last_w = c[EPSILON_ABOVE] * over_gamma;
  const Real normalise = beta > 0 ? 1 / beta : 0, step = phi, shrink = of_r, turn = of_u;
  for (int64 i = pass.first(); i < pass.end(); i += pass.stride()) {
    const Value w_i = of_v * v[i] - of_w * w[i] - of_last_w * last_w[i], x_i = x[i] + step * w_i;
    const Value r_i = shrink * r[i] - turn * u[i], v_i = normalise * z[i];
    last_w[i] = w_i, x[i] = x_i, r[i] = r_i, v[i] = v_i;
  }
  if (!pass.is_last()) return;
  c[EPSILON_ABOVE] = sine * beta, c[DELTA_BAR] = -cosine * beta;
  c[COSINE] = next_cosine, c[SINE] = next_sine, c[PHI_BAR] *= next_sine;
  c[LAST_BETA] = c[BETA], c[BETA] = beta;
  pass.count_step(fabs(of_r * of_r * sums[R_SQUARES] - 2 * of_r * of_u * sums[R_PRODUCT] + of_u * of_u * sums[SQUARES]));
  pass.save_status();
}
