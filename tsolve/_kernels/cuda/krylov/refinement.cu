// The verdict on a round of refinement, for a captured graph, in which the host cannot give it. The rules are those of
// ResidualTest in _solvers/stopping.py, without its search for the cause of a failure.
#include "flat.cuh"

struct Goal {
  double rtol, atol, budget, highest_floor;
  int64 is_fixed_budget, is_last_round;
};

// A task's row of the table that the rounds hand on. It starts as every solver's report does.
struct Progress {
  double status, iterations, residual, r_norm, product_norm, poor_rounds;
};
static_assert(STATUS == 0 && ITERATIONS == 1 && RESIDUAL == 2);

struct Round {
  const Progress* before;  // Null at the start, when the trial is the first iterate.
  Progress* after;
  const double *run, *norms;  // The loop's state after this round, and the table of the trial's residual.
  const Value *trial_x, *trial_r;
  Value *x, *r;
  double* next_run;
};

inline int verdict(const Goal& goal, const Progress& p, double b_norm, int stop) {
  const bool is_spent = p.iterations >= goal.budget, has_ended = is_spent || p.poor_rounds > 0 || goal.is_last_round;
  if (goal.is_fixed_budget) return has_ended ? BUDGET_SPENT : RUNNING;
  const double size = p.product_norm + b_norm;
  if (has_ended && isfinite(size) && p.r_norm <= FLOOR_IN_EPSILONS * EPSILON * size) {
    return p.r_norm < goal.highest_floor * b_norm ? ROUNDING_FLOOR : SINGULAR;
  }
  if (is_spent) return ITERATION_LIMIT;
  if (p.poor_rounds > 0 && (stop == NOT_POSITIVE_DEFINITE || stop == STAGNATED)) return stop;
  if (p.poor_rounds >= PATIENCE || goal.is_last_round) return stop == BREAKDOWN ? BREAKDOWN : STAGNATED;
  return RUNNING;
}

// Every thread of a task reaches the same verdict from tables that this launch does not write, and moves its own row.
FLAT_KERNEL judge(Flat flat, int64 n, int64 tasks, int64 columns, const double* broken_rows, Goal goal, Round round) {
  const int64 task = flat.system(), row = flat.thread();
  const double unit = round.norms[task], b_norm = round.norms[tasks + task], r_norm = round.norms[2 * tasks + task];
  const double product_norm = round.norms[3 * tasks + task], target = fmax(goal.rtol * b_norm, goal.atol * unit);
  const bool is_finite = isfinite(r_norm) && broken_rows[task / columns] == 0;

  Progress p{RUNNING, 0, 0, r_norm, product_norm, 0};
  if (!round.before) {
    if (!is_finite) p.status = NON_FINITE, p.r_norm = nan("");
    else if (r_norm <= target) p.status = CONVERGED;
    else if (goal.budget == 0) p.status = goal.is_fixed_budget ? BUDGET_SPENT : ITERATION_LIMIT;
  } else if (p = round.before[task]; p.status == RUNNING) {
    const double* run = round.run + task * STATE_WIDTH;
    const bool helped = goal.is_fixed_budget ? run[ITERATIONS] > 0 : r_norm < 0.5 * p.r_norm;
    p.iterations += run[ITERATIONS], p.poor_rounds = helped && is_finite ? 0 : p.poor_rounds + 1;
    if (r_norm < p.r_norm || (is_finite && (goal.is_fixed_budget || p.iterations >= goal.budget))) {
      p.r_norm = r_norm, p.product_norm = product_norm;
      if (row < n) round.x[task * n + row] = round.trial_x[task * n + row];
      if (row < n) round.r[task * n + row] = round.trial_r[task * n + row];
    }
    p.status = r_norm <= target ? CONVERGED : verdict(goal, p, b_norm, run[STATUS]);
    // A fixed budget may end early only because nothing is left to reduce.
    const bool has_residual = p.r_norm > FLOOR_IN_EPSILONS * EPSILON * (p.product_norm + b_norm);
    if (p.status == BUDGET_SPENT && (!is_finite || p.iterations < goal.budget) && has_residual) p.status = BREAKDOWN;
  }
  if (row > 0) return;
  p.residual = p.r_norm / (b_norm == 0 ? 1 : b_norm);
  round.after[task] = p;

  const double wanted = fmax(round.before ? 0.5 * target : target, DEEPEST_AIM_IN_EPSILONS * EPSILON * p.product_norm);
  const double reduction = goal.is_fixed_budget ? double(EPSILON) * EPSILON : fmax(wanted / p.r_norm, double(EPSILON));
  double* next = round.next_run + task * STATE_WIDTH;
  for (int k = 0; k < STATE_WIDTH; ++k) next[k] = 0;
  next[STATUS] = p.status == RUNNING ? RUNNING : ITERATION_LIMIT;
  next[TOLERANCE] = reduction * reduction, next[BUDGET] = goal.budget - p.iterations;
}
