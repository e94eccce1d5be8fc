// What the whole-loop kernels share. The slots and stop codes are those of interface.py.
//
// A bundle iterates until all its columns have stopped. One that stops early is still carried along, and may
// fill with NaN, but its x and its state no longer change.
#pragma once
#if RESIDENT
#include "resident_loop.cuh"
#else
#include "streamed_loop.cuh"
#endif
#include "sweeps.cuh"

template <class Pivot>
struct Arrays {
  const Value* values;
  const Pivot* inverse_pivots;
  const Value *rhs, *shadows;
  Value *solutions, *work;
  Wide* projections;
  int64 columns, work_vectors, steps;

  LoopTeam team(const Crew& crew, Matrix& A) const {
    A.select(crew);
    return {crew, A, values + A.first_value(crew.system()), work + crew.task() * BUNDLE * work_vectors * A.n};
  }
};

// The driver's vectors, one column after another. A system's last bundle may have fewer than BUNDLE of them.
template <class T>
struct Given {
  T* data;
  int64 n;
  int count;

  Values operator[](Index i) const {
    Values row{};
#pragma unroll
    for (int j = 0; j < BUNDLE; ++j) {
      if (j == 0 || j < count) row.at[j] = load(data + j * n + i);
    }
    return row;
  }

  void put(Index i, Values row, unsigned columns) const {
#pragma unroll
    for (int j = 0; j < BUNDLE; ++j) {
      if (columns >> j & 1) store(data + j * n + i, row.at[j]);
    }
  }

 private:
  // These give way to the work vectors in the cache, unless those are on the chip.
  static Value load(const Value* at) { return RESIDENT ? *at : load_once(at); }
  static void store(Value* at, Value value) { RESIDENT ? void(*at = value) : store_once(at, value); }
};

// One bundle's view of the arrays, and the progress of this lane's own column.
template <class Pivot>
struct Task {
  const Pivot* inverse_pivots;
  Given<const Value> b, shadow;
  Given<Value> x;
  double* stored_state;
  double iterations;
  int stop;

  Task(const Crew& crew, const LoopTeam& team, int64 n, const Arrays<Pivot>& all, double* states)
      : inverse_pivots(all.inverse_pivots + crew.system() * n) {
    const int64 column = crew.task_of_system() * BUNDLE, first = crew.system() * all.columns + column;
    const int count = BUNDLE == 1 ? 1 : min(int64(BUNDLE), all.columns - column);
    b = {all.rhs + first * n, n, count}, shadow = {all.shadows + first * n, n, count};
    x = {in_register(all.solutions + first * n), n, count};
    stored_state = states + first * STATE_WIDTH;
    for (int k = threadIdx.x; k < BUNDLE * STATE_WIDTH; k += blockDim.x) {
      states_of_block()[k] = k < count * STATE_WIDTH ? stored_state[k] : k % STATE_WIDTH == STOP ? SPENT : 0;
    }
    __syncthreads();
    iterations = state()[ITERATIONS], stop = state()[STOP];
    if (is_new()) team.for_each(n, [&](Index i) { x.put(i, {}, (1 << count) - 1); });
    else team.restore_vectors();
  }

  bool is_new() const { return !columns_where(iterations > 0); }
  unsigned running() const { return columns_where(stop == RUNNING); }

  // The columns that still run have all taken the same number of steps.
  int parity() const { return columns_where(stop == RUNNING && int64(iterations) % 2) != 0; }

  Values precondition(Index i, Values r) const {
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
  T begin(LoopTeam& team, Each<T> product, Each<double> squares) const {
    const auto sums = team.sum(Pair<Each<T>, Each<double>>{product, squares});
    begin_at(sums.second);
    return sums.first;
  }

  // A sum must follow before the first step is counted.
  void begin_at(double squares) const {
    if (threadIdx.x < BUNDLE) state()[FIRST_SQUARES] = squares;
  }

  void stop_if(bool condition, int reason) {
    if (stop == RUNNING && condition) stop = reason;
  }

  void count_step(double squares) {
    if (stop != RUNNING) return;
    const double first = state()[FIRST_SQUARES];
    ++iterations;
    if (threadIdx.x < BUNDLE) state()[ESTIMATE] = squares;
    stop_if(squares <= state()[TOLERANCE] * first, MET);
    stop_if(!(EPSILON * EPSILON * squares < first), BREAKDOWN);
    stop_if(iterations >= state()[BUDGET], SPENT);
  }

  // Every block read the stored state before the loop's first barrier, so it is safe to overwrite.
  template <class Scalars>
  void suspend(const LoopTeam& team, const Scalars& scalars) const {
    if (stop == RUNNING) team.save_vectors();
    __syncthreads();  // The compiler reads the estimate in every thread, before it knows which will need it.
    if (team.thread() >= BUNDLE || state()[STOP] != RUNNING) return;
    double* stored = stored_state + own_column() * STATE_WIDTH;
    stored[ITERATIONS] = iterations, stored[STOP] = stop;
    stored[FIRST_SQUARES] = state()[FIRST_SQUARES];
    stored[ESTIMATE] = state()[ESTIMATE] / state()[FIRST_SQUARES];
    *reinterpret_cast<Scalars*>(stored + CARRIED) = scalars;
  }

 private:
  // The block's copy of the states, which are stored in the host's memory.
  static double* states_of_block() {
    __shared__ double states[BUNDLE * STATE_WIDTH];
    return states;
  }

  static double* state() { return states_of_block() + own_column() * STATE_WIDTH; }
};
