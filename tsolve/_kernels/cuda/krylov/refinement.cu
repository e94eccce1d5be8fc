// The verdict on a round of refinement, for a captured graph, in which the host cannot give it. The rules are those of
// ResidualTest in _solvers/stopping.py, without its search for the cause of a failure.
#include "flat.cuh"

struct Goal {
  double rtol, atol, budget, highest_floor, least_reduction, leeway;
  int64 is_fixed_budget, is_last_round;
};

// The norms of b, of the residual and of |A||x|.
struct Test {
  double b, r, product;

  bool is_at_floor() const { return isfinite(product + b) && r <= FLOOR_IN_EPSILONS * EPSILON * (product + b); }
  double relative() const { return r / (b == 0 ? 1 : b); }
  double reduction_for(double target) const { return fmax(target, DEEPEST_AIM_IN_EPSILONS * EPSILON * product) / r; }
};

// A task's column of the table that `equilibrated_residual` fills.
struct Norms {
  double unit;
  Test plain, weighted;
  double remainder, r_unit;
};
static_assert(sizeof(Norms) == ALL_NORMS * sizeof(double));

// A task's row of the table that the rounds hand on. It starts as every solver's report does.
struct Progress {
  double status, iterations, residual, poor_rounds;
  Norms best;
};
static_assert(STATUS == 0 && ITERATIONS == 1 && RESIDUAL == 2);

struct Round {
  const Progress* before;  // Null at the start, when the trial is the first iterate.
  Progress* after;
  const double *run, *norms;  // The loop's state after this round, and the table of the trial's residual.
  const Value *trial_x, *trial_r;
  Value *x, *r;
  double *r_unit, *next_run;
};

// An iterate's distance from the goal.
struct Standing {
  double target, weighted_target;
  bool is_met, is_at_floor;

  Standing(const Goal& goal, const Norms& norms, double steps = 0) {
    const auto& [unit, plain, weighted, remainder, r_unit] = norms;
    target = fmax(goal.rtol * plain.b, goal.atol * unit);
    const bool meets_atol = fmax(plain.r, LEAST_NORM) <= goal.atol * unit;
    weighted_target = meets_atol || weighted.r == 0 ? weighted.r : target / plain.b * weighted.b;
    const double rtol = target / plain.b, excess = steps / MANY_STEPS;
    const double excuse = weighted.is_at_floor() ? rsqrt(rtol) : fmin(excess * excess, rsqrt(rtol));
    const double allowance = fmax(goal.leeway, remainder <= rtol ? excuse : 1);
    is_met = plain.r <= target && weighted.r / allowance <= weighted_target;
    is_at_floor = (plain.r <= target || plain.is_at_floor()) && (weighted.r <= weighted_target || weighted.is_at_floor());
  }
};

inline int verdict(const Goal& goal, const Progress& p, int stop) {
  const bool is_spent = p.iterations >= goal.budget, has_ended = is_spent || p.poor_rounds > 0 || goal.is_last_round;
  if (goal.is_fixed_budget) return has_ended ? BUDGET_SPENT : RUNNING;
  if (has_ended && Standing(goal, p.best).is_at_floor) {
    return p.best.weighted.relative() < goal.highest_floor ? ROUNDING_FLOOR : SINGULAR;
  }
  if (is_spent) return ITERATION_LIMIT;
  if (p.poor_rounds > 0 && (stop == NOT_POSITIVE_DEFINITE || stop == STAGNATED)) return stop;
  if (p.poor_rounds >= PATIENCE || goal.is_last_round) return stop == BREAKDOWN ? BREAKDOWN : STAGNATED;
  return RUNNING;
}

inline bool has_halved(const Goal& goal, const Norms& best, const Norms& trial) {
  const bool is_settled = best.plain.is_at_floor() && best.weighted.r <= Standing(goal, best).weighted_target;
  const bool in_other_units = trial.weighted.relative() < 0.5 * best.weighted.relative() || trial.remainder < 0.5 * best.remainder;
  return trial.plain.r < 0.5 * best.plain.r || (in_other_units && !is_settled);
}

// Every thread of a task reaches the same verdict from tables that this launch does not write, and moves its own row.
FLAT_KERNEL judge(Flat flat, int64 n, int64 tasks, int64 columns, const double* broken_rows, Goal goal, Round round) {
  const int64 task = flat.system(), row = flat.thread();
  double numbers[ALL_NORMS];
  for (int k = 0; k < ALL_NORMS; ++k) numbers[k] = round.norms[k * tasks + task];
  Norms trial;
  memcpy(&trial, numbers, sizeof(Norms));
  const bool is_finite = isfinite(trial.plain.r) && broken_rows[task / columns] == 0;
  const double steps = round.before ? round.before[task].iterations + round.run[task * STATE_WIDTH + ITERATIONS] : 0;
  const bool is_met = Standing(goal, trial, steps).is_met;

  Progress p{RUNNING, 0, 0, 0, trial};
  if (!round.before) {
    if (!is_finite) p.status = NON_FINITE, p.best.plain.r = nan("");
    else if (is_met) p.status = CONVERGED;
    else if (goal.budget == 0) p.status = goal.is_fixed_budget ? BUDGET_SPENT : ITERATION_LIMIT;
  } else if (p = round.before[task]; p.status == RUNNING) {
    const double* run = round.run + task * STATE_WIDTH;
    const bool helped = is_finite && (goal.is_fixed_budget ? run[ITERATIONS] > 0 : has_halved(goal, p.best, trial));
    p.iterations += run[ITERATIONS], p.poor_rounds = helped ? 0 : p.poor_rounds + 1;
    const bool is_last = is_finite && (goal.is_fixed_budget || p.iterations >= goal.budget);
    if (is_met || helped || is_last || trial.remainder < p.best.remainder) {
      p.best = trial;
      if (row < n) round.x[task * n + row] = round.trial_x[task * n + row];
      if (row < n) round.r[task * n + row] = round.trial_r[task * n + row];
    }
    // A small residual may be luck if x is huge, and only the host could find out.
    const bool has_grown = !goal.is_fixed_budget && EPSILON * trial.weighted.product > SUSPECT_GROWTH * trial.weighted.b;
    p.status = is_met ? has_grown ? SINGULAR : CONVERGED : verdict(goal, p, run[STATUS]);
    // A fixed budget may end early only because nothing is left to reduce.
    const bool is_early = !is_finite || p.iterations < goal.budget;
    if (p.status == BUDGET_SPENT && is_early && !p.best.plain.is_at_floor()) p.status = BREAKDOWN;
  }
  if (row > 0) return;
  p.residual = p.best.plain.relative();
  round.after[task] = p, round.r_unit[task] = p.best.r_unit;

  const Standing standing(goal, p.best);
  const double margin = round.before ? 0.5 : 1;
  const double wanted = fmin(p.best.plain.reduction_for(margin * standing.target),
                             p.best.weighted.reduction_for(margin * standing.weighted_target));
  const double reduction = fmax(goal.is_fixed_budget ? 0 : wanted, goal.least_reduction);
  double* next = round.next_run + task * STATE_WIDTH;
  for (int k = 0; k < STATE_WIDTH; ++k) next[k] = 0;
  next[STATUS] = p.status == RUNNING ? RUNNING : ITERATION_LIMIT;
  next[TOLERANCE] = reduction * reduction, next[BUDGET] = goal.budget - p.iterations;
}
