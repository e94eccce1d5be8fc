// What the whole-loop kernels share. The slots and stop codes are those of interface.py.
//
// A column block iterates until all its columns have stopped. A column that stops early is still computed, and may fill
// with NaN, but its x and its state no longer change.
#pragma once
#if RESIDENT
#include "resident_loop.cuh"
#else
#include "streamed_loop.cuh"
#endif
#include "sweeps.cuh"

template <class Diagonal>
struct Arrays {
  const Value* values;
  const Diagonal* inverse_diagonal;
  const Value *rhs, *shadows;
  Value *solutions, *work;
  Wide* projections;
  int64 columns, work_vectors, steps;

  LoopTeam team(const LaunchDescriptor& launch, Matrix& A) const {
    A.select(launch);
    return {launch, A, values + A.first_value(launch.system()),
            work + launch.task() * COLUMN_BLOCK * work_vectors * A.n};
  }
};

// The caller's vectors, one column after another. A system's last column block may be incomplete.
template <class T>
struct Given {
  T* data;
  int64 n;
  int count;

  Values operator[](Index i) const {
    Values row{};
#pragma unroll
    for (int j = 0; j < COLUMN_BLOCK; ++j) {
      if (j == 0 || j < count) row.at[j] = load(data + j * n + i);
    }
    return row;
  }

  void put(Index i, Values row, unsigned columns) const {
#pragma unroll
    for (int j = 0; j < COLUMN_BLOCK; ++j) {
      if (columns >> j & 1) store(data + j * n + i, row.at[j]);
    }
  }

 private:
  // These are evicted from the cache before the work vectors, unless those are in shared memory.
  static Value load(const Value* at) { return RESIDENT ? *at : load_once(at); }
  static void store(Value* at, Value value) { RESIDENT ? void(*at = value) : store_once(at, value); }
};

// One column block's view of the arrays, and the progress of this lane's own column.
template <class Diagonal>
struct Task {
  const Diagonal* inverse_diagonal;
  Given<const Value> b, shadow;
  Given<Value> x;
  double* stored_state;
  double iterations;
  int stop;

  Task(const LaunchDescriptor& launch, const LoopTeam& team, int64 n, const Arrays<Diagonal>& all, double* states)
      : inverse_diagonal(all.inverse_diagonal + launch.system() * n) {
    const int64 column = launch.task_of_system() * COLUMN_BLOCK, first = launch.system() * all.columns + column;
    const int count = COLUMN_BLOCK == 1 ? 1 : min(int64(COLUMN_BLOCK), all.columns - column);
    b = {all.rhs + first * n, n, count}, shadow = {all.shadows + first * n, n, count};
    x = {in_register(all.solutions + first * n), n, count};
    stored_state = states + first * STATE_WIDTH;
    for (int k = threadIdx.x; k < COLUMN_BLOCK * STATE_WIDTH; k += blockDim.x) {
      states_of_block()[k] = k < count * STATE_WIDTH ? stored_state[k] : k % STATE_WIDTH == STATUS ? ITERATION_LIMIT : 0;
    }
    __syncthreads();
    iterations = state()[ITERATIONS], stop = state()[STATUS];
    if (is_new()) team.for_each(n, [&](Index i) { x.put(i, {}, (1 << count) - 1); });
    else team.restore_vectors();
  }

  bool is_new() const { return !columns_where(iterations > 0); }
  unsigned running() const { return columns_where(stop == RUNNING); }

  // The columns that still run have all taken the same number of steps.
  int parity() const { return columns_where(stop == RUNNING && int64(iterations) % 2) != 0; }

  Values precondition(Index i, Values r) const {
    if constexpr (JACOBI) return inverse_diagonal[i] * r;
    return r;
  }

  // The method's own scalars, which are saved in the state between launches.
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
    if (threadIdx.x < COLUMN_BLOCK) state()[FIRST_SQUARES] = squares;
  }

  void stop_if(bool condition, int reason) {
    if (stop == RUNNING && condition) stop = reason;
  }

  void count_step(double squares) {
    if (stop != RUNNING) return;
    const double first = state()[FIRST_SQUARES];
    ++iterations;
    if (threadIdx.x < COLUMN_BLOCK) state()[ESTIMATE] = squares;
    stop_if(squares <= state()[TOLERANCE] * first, CONVERGED);
    stop_if(!(EPSILON * EPSILON * squares < first), BREAKDOWN);
    stop_if(iterations >= state()[BUDGET], ITERATION_LIMIT);
  }

  // Every block read the stored state before the loop's first barrier, so it is safe to overwrite.
  template <class Scalars>
  void suspend(const LoopTeam& team, const Scalars& scalars) const {
    if (stop == RUNNING) team.save_vectors();
    __syncthreads();  // The compiler reads the estimate in every thread, before it knows which will need it.
    if (team.thread() >= COLUMN_BLOCK || state()[STATUS] != RUNNING) return;
    double* stored = stored_state + own_column() * STATE_WIDTH;
    stored[ITERATIONS] = iterations, stored[STATUS] = stop;
    stored[FIRST_SQUARES] = state()[FIRST_SQUARES];
    stored[ESTIMATE] = state()[ESTIMATE] / state()[FIRST_SQUARES];
    *reinterpret_cast<Scalars*>(stored + CARRIED) = scalars;
  }

 private:
  // The block's copy of the states.
  static double* states_of_block() {
    __shared__ double states[COLUMN_BLOCK * STATE_WIDTH];
    return states;
  }

  static double* state() { return states_of_block() + own_column() * STATE_WIDTH; }
};
