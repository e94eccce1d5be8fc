// Solves with the factors, by the steps of host/solve.py. One block of threads takes a run of SOLVED_TOGETHER pivots of
// a front. If the front is tall, other blocks share the rows under that run.
#include "fronts.cuh"

// Each warp has several pivots of a block. All their loads come first, so that they wait for memory together.
constexpr int WARPS = THREADS / WARP, EACH = PIVOT_BLOCK / WARPS;

struct Vectors {
  const Wide* b;
  Wide* x;
  Value* work;
  const double* states;  // Null, or in a captured graph a row for each vector, which is left alone unless it is RUNNING.
  const int64* places;  // Of each front's update of the right-hand side.
  const int *source_starts, *sources;  // For each row of each front, the places that its children add to it.
  int64 columns, room, side;
};

// This block's front and right-hand side. Neighbouring blocks have the same front, and so share its trip from memory.
struct Place {
  Task task;
  Front front;
  int64 copy, vector;
  Value *y, *found, *updates;  // In the order of elimination: the results of the way up and of the way down.
  const Value* inverses;
  int end, reach;  // Of the run of pivots, and of the rows that go with it.
  bool leads, is_idle;  // Whether its right-hand side is the first, and whether that needs no work.

  Place(const Tree& tree, const Numbers& numbers, const Vectors& vectors, const Phase& phase) {
    const unsigned column = blockIdx.x % unsigned(vectors.columns), rest = blockIdx.x / unsigned(vectors.columns);
    const int64 layer = rest / unsigned(phase.count);
    task = phase.tasks[rest % unsigned(phase.count)], front = tree.fronts[task.front], copy = numbers.copy(layer);
    vector = (copy * vectors.columns + column) * tree.n, leads = column == 0;
    y = vectors.work + (layer * vectors.columns + column) * (2 * tree.n + vectors.room);
    found = y + tree.n, updates = found + tree.n, inverses = numbers.inverse_pivots + copy * tree.n + front.first;
    end = min(front.width, phase.pivot + SOLVED_TOGETHER), reach = front.size - end > TALL_FRONT ? end : front.size;
    is_idle = vectors.states && vectors.states[(copy * vectors.columns + column) * STATE_WIDTH + STATUS] != RUNNING;
  }

  // Start the run's columns on their way from memory, while the launch before is still at work.
  void prefetch(const Value* panel, int64 pivot) const {
    constexpr int LINE = 128 / sizeof(Value);
    for (int j = pivot + threadIdx.x / WARP; j < end && leads && !is_idle; j += WARPS) {
      for (int i = pivot + lane() * LINE; i < reach; i += WARP * LINE)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(panel + j * front.size + i));
    }
  }

  // The front's right-hand side.
  Value& side_at(const Vectors& vectors, int i) const {
    return i < front.width ? y[front.first + i] : updates[vectors.places[task.front] + i - front.width];
  }
};

// What a row of a front starts with. All but its children's numbers can be read before they have finished.
struct Inflow {
  Value given = Value(0);
  int at = 0, end = 0, first = -1, second = -1;

  Inflow(const Tree& tree, const Numbers& numbers, const Vectors& vectors, const Place& place, int row) {
    if (row >= place.front.size) return;
    at = vectors.source_starts[place.front.row_start + row], end = vectors.source_starts[place.front.row_start + row + 1];
    if (row < place.front.width) {
      const int64 pivot = vectors.side * tree.n + place.front.first + row;
      given = Value(numbers.scales[2 * place.copy * tree.n + pivot] * vectors.b[place.vector + tree.orders[pivot]]);
    }
    if (at < end) first = vectors.sources[at];
    if (at + 1 < end) second = vectors.sources[at + 1];
  }

  Value sum(const Vectors& vectors, const Value* updates) const {
    Value total = given + (first < 0 ? Value(0) : updates[first]) + (second < 0 ? Value(0) : updates[second]);
    for (int more = at + 2; more < end; ++more) total = total + updates[vectors.sources[more]];
    return total;
  }
};

// Over up to a block of columns.
inline Value row_times(const Value* row, int64 stride, const Value* vector, int n) {
  constexpr int AT_ONCE = 128 / sizeof(Value) < PIVOT_BLOCK ? 128 / sizeof(Value) : PIVOT_BLOCK;
  Value sum = 0;
  for (int first = 0; first < n; first += AT_ONCE) {
    Value entries[AT_ONCE];
#pragma unroll
    for (int j = 0; j < AT_ONCE; ++j) entries[j] = first + j < n ? row[(first + j) * stride] : Value(0);
#pragma unroll
    for (int j = 0; j < AT_ONCE; ++j) sum = first + j < n ? multiply_add(entries[j], vector[first + j], sum) : sum;
  }
  return sum;
}

FRONT_KERNEL forward(Tree tree, Numbers numbers, Vectors vectors, Phase phase) {
  __shared__ Value solved[PIVOT_BLOCK], sides[SOLVED_TOGETHER + TALL_FRONT];  // From the run's first row on.
  const Place place(tree, numbers, vectors, phase);
  const Front& front = place.front;
  const Value* panel = numbers.panel(place.copy, vectors.side, front);
  const int pivot = phase.pivot;
  place.prefetch(panel, pivot);
  Inflow next(tree, numbers, vectors, place, pivot || place.is_idle ? front.size : threadIdx.x);
  wait_for_earlier_launch();
  if (place.is_idle) return;
  if (pivot) {
    for (int i = pivot + threadIdx.x; i < place.reach; i += THREADS) sides[i - pivot] = place.side_at(vectors, i);
  } else {
    for (int i = threadIdx.x; i < front.size; i += THREADS) {
      const Value sum = next.sum(vectors, place.updates);
      next = Inflow(tree, numbers, vectors, place, i + THREADS);
      if (i < place.reach) sides[i] = sum;
      else place.side_at(vectors, i) = sum;
    }
  }
  for (int k = pivot; k < place.end; k += PIVOT_BLOCK) {
    const int n = min(PIVOT_BLOCK, place.end - k);
    const Value* columns = panel + k * front.size;
    const int first = threadIdx.x / WARP * EACH, own = first + lane() % EACH;
    const Value inverse = own < n ? place.inverses[k + own] : Value(0);
    Value terms[EACH];
#pragma unroll
    for (int j = 0; j < EACH; ++j) {
      terms[j] = first + j < n && lane() < n ? columns[(first + j) * front.size + k + lane()] : Value(0);
    }
    __syncthreads();
    const Value given = lane() < n ? sides[k - pivot + lane()] : Value(0);
    for (Value& term : terms) term = term * given;
    const Value sum = warp_sum(sum_for_each_lane(terms), WARP, EACH);
    if (lane() < EACH) solved[own] = inverse * sum;
    __syncthreads();
    if (threadIdx.x < n) place.y[front.first + k + threadIdx.x] = solved[threadIdx.x];
    for (int i = k + n + threadIdx.x; i < place.reach; i += THREADS) {
      sides[i - pivot] = sides[i - pivot] - row_times(columns + i, front.size, solved, n);
      if (k + n == place.end) place.side_at(vectors, i) = sides[i - pivot];
    }
  }
}

// A warp's width of rows, with the run's pivots shared among the warps.
FRONT_KERNEL forward_below(Tree tree, Numbers numbers, Vectors vectors, Phase phase) {
  __shared__ Value sums[WARPS][WARP];
  const Place place(tree, numbers, vectors, phase);
  wait_for_earlier_launch();
  if (place.is_idle) return;
  const Front& front = place.front;
  const int i = place.task.row + lane();
  const Value* row = numbers.panel(place.copy, vectors.side, front) + i;
  static_assert(SOLVED_TOGETHER == WARPS * PIVOT_BLOCK);
  const int first = phase.pivot + threadIdx.x / WARP * PIVOT_BLOCK;
  const int n = i < front.size ? min(PIVOT_BLOCK, place.end - first) : 0;
  Value sum = row_times(row + first * front.size, front.size, place.y + front.first + first, n);
  sums[threadIdx.x / WARP][lane()] = sum;
  __syncthreads();
  if (threadIdx.x >= WARP || i >= front.size) return;
  for (int warp = 1; warp < WARPS; ++warp) sum = sum + sums[warp][lane()];
  place.side_at(vectors, i) = place.side_at(vectors, i) - sum;
}

// A block for each pivot. Its sum waits where the pivot's result will go.
FRONT_KERNEL backward_below(Tree tree, Numbers numbers, Vectors vectors, Phase phase) {
  __shared__ Value sums[WARPS];
  const Place place(tree, numbers, vectors, phase);
  wait_for_earlier_launch();
  if (place.is_idle) return;
  const Front& front = place.front;
  const Value* column = numbers.panel(place.copy, 1 - vectors.side, front) + place.task.column * front.size;
  const int* rows = tree.rows + front.row_start;
  Value sum = 0;
#pragma unroll 4
  for (int i = place.end + threadIdx.x; i < front.size; i += THREADS)
    sum = multiply_add(column[i], place.found[rows[i]], sum);
  sum = warp_sum(sum);
  if (lane() == 0) sums[threadIdx.x / WARP] = sum;
  __syncthreads();
  if (threadIdx.x) return;
  for (int warp = 1; warp < WARPS; ++warp) sum = sum + sums[warp];
  place.found[front.first + place.task.column] = sum;
}

FRONT_KERNEL backward(Tree tree, Numbers numbers, Vectors vectors, Phase phase) {
  __shared__ Value reduced[PIVOT_BLOCK], known[SOLVED_TOGETHER + TALL_FRONT];  // From the run's first row on.
  const Place place(tree, numbers, vectors, phase);
  const Front& front = place.front;
  const Value* panel = numbers.panel(place.copy, 1 - vectors.side, front);
  const int pivot = phase.pivot;
  place.prefetch(panel, pivot);
  int rows[TALL_FRONT / THREADS];
#pragma unroll
  for (int turn = 0, i = place.end + threadIdx.x; turn < TALL_FRONT / THREADS; ++turn, i += THREADS)
    rows[turn] = i < place.reach ? tree.rows[front.row_start + i] : -1;
  wait_for_earlier_launch();
  if (place.is_idle) return;
#pragma unroll
  for (int turn = 0; turn < TALL_FRONT / THREADS; ++turn) {
    if (rows[turn] >= 0) known[place.end - pivot + turn * THREADS + threadIdx.x] = place.found[rows[turn]];
  }
  for (int k = (place.end - 1) / PIVOT_BLOCK * PIVOT_BLOCK; k >= pivot; k -= PIVOT_BLOCK) {
    const int n = min(PIVOT_BLOCK, place.end - k);
    const int first = k + threadIdx.x / WARP * EACH, own = first + lane() % EACH;
    const bool reports = lane() < EACH && own < k + n;
    const Value y = reports ? numbers.mirrored(place.y[front.first + own]) : Value(0);
    const Value inverse = reports ? place.inverses[own] : Value(0);
    const Value of_tall = reports && place.reach < front.size ? place.found[front.first + own] : Value(0);
    const int64 at = (1 - vectors.side) * tree.n + front.first + k + min(int(threadIdx.x), n - 1);
    const double scale = numbers.scales[2 * place.copy * tree.n + at];
    const int unknown = tree.orders[at];
    __syncthreads();
    Value terms[EACH] = {};
#pragma unroll 2
    for (int i = k + n + lane(); i < place.reach && first < k + n; i += WARP) {
#pragma unroll
      for (int j = 0; j < EACH; ++j)
        terms[j] = multiply_add(panel[min(first + j, k + n - 1) * front.size + i], known[i - pivot], terms[j]);
    }
    const Value sum = warp_sum(sum_for_each_lane(terms), WARP, EACH);
    if (reports) reduced[own - k] = y - inverse * (sum + of_tall);
    __syncthreads();
    if (const int i = k + threadIdx.x; i < k + n) {
      const Value x = row_times(panel + k * front.size + i, front.size, reduced, n);
      place.found[front.first + i] = known[i - pivot] = x;
      vectors.x[place.vector + unknown] = scale * widen(numbers.mirrored(x));
    }
  }
}
