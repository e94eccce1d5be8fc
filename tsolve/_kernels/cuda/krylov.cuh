// What the whole-loop kernels share. The launcher defines JACOBI, and the slots and stop codes of interface.py.
#pragma once
#include "sliced_ell.cuh"

template <class Pivot>
struct Arrays {
  const Value* values;
  const Pivot* inverse_pivots;
  const Value* rhs;
  const Value* shadows;
  Value* solutions;
  Value* work;
  int64 work_vectors;
  double* states;
  int64 steps;
};

// One task's view of the arrays, and its progress. Every thread of the team holds the same copy.
template <class Pivot>
struct Task {
  const Value *values, *b, *shadow;
  const Pivot* inverse_pivots;
  Value *x, *work;
  double* state;
  int64 n, iterations;
  int stop;

  Task(const Crew& crew, const SlicedEll& A, const Arrays<Pivot>& all)
      : values(all.values + crew.system() * A.padded_entries),
        b(all.rhs + crew.task() * A.n),
        shadow(all.shadows + crew.task() * A.n),
        inverse_pivots(all.inverse_pivots + crew.system() * A.n),
        x(all.solutions + crew.task() * A.n),
        work(all.work + crew.task() * all.work_vectors * A.n),
        state(all.states + crew.task() * STATE_WIDTH),
        n(A.n),
        iterations(state[ITERATIONS]),
        stop(state[STOP]) {
    if (threadIdx.x == 0) limits() = {state[TOLERANCE], state[CEILING], state[BUDGET]};
  }

  Value* vector(int number) const { return work + number * n; }

  Value precondition(Index i, Value r) const {
    if constexpr (JACOBI) return inverse_pivots[i] * r;
    return r;
  }

  // The method's own scalars, which wait in the state between launches.
  template <class Scalars>
  Scalars& carried() const {
    static_assert(sizeof(Scalars) <= (STATE_WIDTH - CARRIED) * sizeof(double));
    return *reinterpret_cast<Scalars*>(state + CARRIED);
  }

  void count_step(const Team& team, double estimate) {
    ++iterations;
    if (team.leads()) state[ESTIMATE] = estimate;
    if (estimate <= limits().tolerance) stop = MET;
    else if (!(estimate < limits().ceiling)) stop = BREAKDOWN;
    else if (iterations >= limits().budget) stop = SPENT;
  }

  // Every thread read the state before the loop's first barrier, so it is safe to overwrite.
  template <class Scalars>
  void suspend(const Team& team, const Scalars& scalars) const {
    if (team.leads()) state[ITERATIONS] = iterations, state[STOP] = stop, carried<Scalars>() = scalars;
  }

  // A barrier empties the L1 cache, so what each step reads is kept in shared memory.
  struct Limits {
    double tolerance, ceiling, budget;
  };
  static Limits& limits() {
    __shared__ Limits of_block;
    return of_block;
  }
};
