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
  int64 steps;
};

// The compiler would rather work an address out again at each use than spend registers on it. A small team has
// registers to spare, and its speed is set by the number of instructions.
template <class T>
T* in_register(T* pointer) {
  if constexpr (ONE_BLOCK) {
    asm("" : "+l"(pointer));
    __builtin_assume(__isGlobal(pointer));
  }
  return pointer;
}

// One task's view of the arrays, and its progress. Every thread of the team holds the same copy.
template <class Pivot>
struct Task {
  const Value *values, *b, *shadow;
  const Pivot* inverse_pivots;
  Value *x, *work;
  double* stored_state;
  int64 n;
  double iterations;
  int stop;

  Task(const Crew& crew, const Team& team, const SlicedEll& A, const Arrays<Pivot>& all, double* states)
      : values(in_register(all.values + crew.system() * A.padded_entries)),
        b(all.rhs + crew.task() * A.n),
        shadow(all.shadows + crew.task() * A.n),
        inverse_pivots(all.inverse_pivots + crew.system() * A.n),
        x(in_register(all.solutions + crew.task() * A.n)),
        work(all.work + crew.task() * all.work_vectors * A.n),
        stored_state(states + crew.task() * STATE_WIDTH),
        n(A.n) {
    if (threadIdx.x < STATE_WIDTH) state()[threadIdx.x] = stored_state[threadIdx.x];
    __syncthreads();
    iterations = state()[ITERATIONS], stop = state()[STOP];
    if (iterations == 0) team.for_each(n, [&](Index i) { x[i] = Value(0); });
  }

  Value* vector(int number) const { return in_register(work + number * n); }

  Value precondition(Index i, Value r) const {
    if constexpr (JACOBI) return inverse_pivots[i] * r;
    return r;
  }

  // The method's own scalars, which wait in the state between launches.
  template <class Scalars>
  Scalars carried() const {
    static_assert(sizeof(Scalars) <= (STATE_WIDTH - CARRIED) * sizeof(double));
    Scalars scalars;
    memcpy(&scalars, state() + CARRIED, sizeof(Scalars));
    return scalars;
  }

  // Finish the set-up: sum the method's first inner product and |r|^2 over the team.
  template <class T>
  T begin(Team& team, T product, double squares) const {
    const auto sums = team.sum(Pair<T, double>{product, squares});
    if (threadIdx.x == 0) state()[FIRST_SQUARES] = sums.second;
    return sums.first;
  }

  void count_step(double squares) {
    const double first = state()[FIRST_SQUARES];
    ++iterations;
    if (threadIdx.x == 0) state()[ESTIMATE] = squares;
    if (squares <= state()[TOLERANCE] * first) stop = MET;
    else if (!(EPSILON * EPSILON * squares < first)) stop = BREAKDOWN;
    else if (iterations >= state()[BUDGET]) stop = SPENT;
  }

  // Every block read the stored state before the loop's first barrier, so it is safe to overwrite.
  template <class Scalars>
  void suspend(const Team& team, const Scalars& scalars) const {
    if (!team.leads()) return;
    stored_state[ITERATIONS] = iterations, stored_state[STOP] = stop;
    stored_state[FIRST_SQUARES] = state()[FIRST_SQUARES];
    stored_state[ESTIMATE] = state()[ESTIMATE] / state()[FIRST_SQUARES];
    *reinterpret_cast<Scalars*>(stored_state + CARRIED) = scalars;
  }

  // The block's copy of the state, which is stored in the host's memory.
  static double* state() {
    __shared__ double of_block[STATE_WIDTH];
    return of_block;
  }
};
