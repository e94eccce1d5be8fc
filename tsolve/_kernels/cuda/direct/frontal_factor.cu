// The numeric factorisation: right-looking within the pivot columns, and then one product for the update matrix.
// A block of pivots updates only its own run of UPDATED_TOGETHER columns, and that run then updates the others.
#include "fronts.cuh"
#include "tile.cuh"

struct Work {
  const Wide* values;
  Value *pivots, *updates;
  const int64* places;  // Of each front's update matrix.
  int64 entries, room;
};

struct Place : FrontTask {
  Value* updates;

  Place(const Tree& tree, const Numbers& numbers, const Work& work, const Phase& phase, int sides)
      : FrontTask(tree, numbers, phase, sides), updates(work.updates + layer(phase) * work.room) {
    wait_for_earlier_launch();
  }
};

struct FrontTile : Tile {
  // Add −Z D⁻¹ Z'ᵀ over `count` pivots, where Z' is the other side, for the columns before `end`.
  void eliminate(const Tree& tree, const Numbers& numbers, const Place& place, int64 pivot, int count, int64 end) {
    const auto& [task, front, copy, side] = static_cast<const FrontTask&>(place);
    const int64 size = front.size;
    const Value* own = numbers.panel(copy, side, front) + pivot * size + task.row;
    const Value* other = numbers.panel(copy, 1 - side, front) + pivot * size + task.column;
    const Value* inverses = numbers.inverse_pivots + copy * tree.n + front.first + pivot;
    add_product(
        size - task.row, end - task.column, count, [=](int i, int k) { return own[k * size + i]; },
        [=](int j, int k) { return numbers.mirrored(other[k * size + j]) * (Real(-1) * inverses[k]); });
  }

  // Extend-add. For each child, the threads first find which of its rows land in the tile's rows and columns.
  void add_children(const Tree& tree, const Work& work, const Place& place) {
    __shared__ int sources[2][TILE];
    for (int64 link = place.front.child_start; link < place.front.child_end; ++link) {
      const int number = tree.children[link];
      const Front& child = tree.fronts[number];
      const int below = child.size - child.width, *positions = tree.positions + child.row_start + child.width;
      if (threadIdx.x < 2 * TILE) sources[threadIdx.x / TILE][threadIdx.x % TILE] = -1;
      __syncthreads();
      for (int k = threadIdx.x; k < below; k += THREADS) {
        const unsigned i = positions[k] - place.task.row, j = positions[k] - place.task.column;
        if (i < TILE) sources[0][i] = k;
        if (j < TILE) sources[1][j] = k;
      }
      __syncthreads();
      const Value* update = place.updates + work.places[number];
      for_each([&](int i, int j, Value& sum) {
        const int row = sources[0][i], column = sources[1][j];
        if (column >= 0 && row >= column) sum = sum + update[int64(column) * below + row];
      });
      __syncthreads();
    }
  }

  // Call visit(row, column, entry) on and below the front's diagonal, in the columns before `end`.
  template <class Visit>
  void for_lower(const Place& place, int64 end, Visit visit) {
    for_each([&](int i, int j, Value entry) {
      const int64 row = place.task.row + i, column = place.task.column + j;
      if (column < end && column <= row && row < place.front.size) visit(row, column, entry);
    });
  }
};

FRONT_KERNEL assemble(Tree tree, Numbers numbers, Work work, Phase phase) {
  const Place place(tree, numbers, work, phase, numbers.sides);
  const auto& [task, front, copy, side] = static_cast<const FrontTask&>(place);
  Value* panel = numbers.panel(copy, side, front);
  const int64 size = front.size;
  FrontTile tile;
  tile.add_children(tree, work, place);
  tile.for_lower(place, front.width, [=](int64 i, int64 j, Value entry) { panel[j * size + i] = entry; });
  __syncthreads();
  place.for_each_entry(tree, numbers, [&](int i, int64 j, int64 entry, double of_row, double of_column) {
    if (unsigned(i - place.task.row) >= TILE) return;
    const Wide scaled = of_row * (of_column * work.values[place.copy * work.entries + entry]);
    panel[j * size + i] = panel[j * size + i] + Value(scaled);
  });
}

#if THREADS != SMALL_TILE_THREADS
// Within √2 of the modulus, and much quicker.
inline Real rough_size(Value x) { return fabs(real_part(x)) + fabs(imaginary_part(x)); }

inline Real reciprocal(Real x) { return 1 / x; }
inline Complex<Real> reciprocal(Complex<Real> z) { return 1 / (z.re * z.re + z.im * z.im) * conjugate(z); }

// One block of pivots, with a lane for each row. host/pivots.py takes the same steps.
struct PivotBlock {
  using Square = Value[PIVOT_BLOCK][PIVOT_BLOCK + 1];  // By columns.
  Square &F, *H;
  int n;

  int largest_in(int column, int begin) const {
    int row = begin;
    for (int i = begin + 1; i < n; ++i) row = rough_size(F[column][i]) > rough_size(F[column][row]) ? i : row;
    return row;
  }

  void enlarge_pivot(const Numbers& numbers, int k) {
    const int p = largest_in(k, k + 1), i = threadIdx.x;
    const Value pivot = F[k][k], link = F[k][p];
    Value t = conjugate(link) / modulus(link);
    if (numbers.sides == 2) {
      if (!(pivot == Value(0))) t = t * (pivot / modulus(pivot));
    } else {
      const Real weight = modulus(link) / fmax(modulus(link), rough_size(F[p][largest_in(p, k)]));
      if (rough_size(pivot) >= PIVOT_THRESHOLD * weight * modulus(link)) return;
      t = weight * t;
      if (real_part(pivot + t * numbers.mirrored(t) * F[p][p]) < 0) t = Real(-1) * t;
    }
    __syncthreads();
    if (numbers.sides == 1 && k <= i && i < n) F[k][i] = F[k][i] + numbers.mirrored(t) * F[p][i];
    __syncthreads();
    if (k <= i && i < n) F[i][k] = F[i][k] + t * F[i][p];
    if (i < n) H[0][k][i] = H[0][k][i] + t * H[0][p][i];
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, sizeof(Value) > 8 ? 2 : 4) diagonalise(Tree tree, Numbers numbers, Work work, Phase phase) {
  extern __shared__ PivotBlock::Square squares[];
  const Place place(tree, numbers, work, phase, 1);
  const int64 size = place.front.size, corner = phase.pivot * (size + 1);
  const int64 first = place.copy * tree.n + place.front.first + phase.pivot;
  PivotBlock block{squares[0], squares + 1, int(min(int64(PIVOT_BLOCK), place.front.width - phase.pivot))};
  auto& [F, H, n] = block;
  Value* lower = numbers.panel(place.copy, 0, place.front) + corner;
  Value* upper = numbers.panel(place.copy, 1, place.front) + corner;
  constexpr int WARPS = THREADS / WARP, EACH = PIVOT_BLOCK / WARPS;
  const int i = lane(), warp = threadIdx.x / WARP;

  for (int j = warp; j < n && i < n; j += WARPS) {
    if (i > j) F[i][j] = numbers.mirrored(upper[j * size + i]);
    if (i >= j) F[j][i] = lower[j * size + i];
    for (int side = 0; side < numbers.sides; ++side) H[side][j][i] = Value(i == j);
  }
  __syncthreads();

  // A warp keeps its columns in registers, and stores each when it becomes the pivot's. The first is column `next`.
  struct Column {
    Value F, H0, H1;
  } own[EACH] = {};
  const bool is_general = numbers.sides == 2;
  const Real zero_pivot = numbers.zero_pivot();
  Value *pivots = work.pivots + first, *inverse_pivots = numbers.inverse_pivots + first;
  int next = warp;
  const auto load = [&](int j, Column& column) {
    if (j < block.n && i < block.n) column = {block.F[j][i], block.H[0][j][i], block.H[is_general][j][i]};
  };
  const auto store = [&](int j, const Column& column) {
    if (j >= block.n) return;
    block.F[j][i] = column.F, block.H[0][j][i] = column.H0;
    if (is_general) block.H[1][j][i] = column.H1;
  };
  const auto for_own_columns = [&](auto visit) {
#pragma unroll
    for (int turn = 0; turn < EACH; ++turn) visit(next + turn * WARPS, own[turn]);
  };
  for_own_columns(load);
  for (int k = 0; k < n; ++k) {
    if (next == k) {
      store(k, own[0]), next += WARPS;
#pragma unroll
      for (int turn = 1; turn < EACH; ++turn) own[turn - 1] = own[turn];
    }
    __syncthreads();
    // A step is one long chain of latencies, so all that can overlap has no branch between.
    Value found, inverse, in_row[EACH], in_column[EACH];
    Column multipliers;
    const auto read_pivot = [&] {
      found = numbers.is_hermitian ? Value(real_part(block.F[k][k])) : block.F[k][k];
#pragma unroll
      for (int turn = 0; turn < EACH; ++turn)
        in_row[turn] = from_lane(own[turn].F, k), in_column[turn] = block.F[k][(next + turn * WARPS) % PIVOT_BLOCK];
      multipliers = {i > k ? block.F[k][i] : Value(0), block.H[0][k][i], block.H[is_general][k][i]};
      inverse = reciprocal(rough_size(found) < zero_pivot ? Value(PERTURBED_PIVOT) : found);
    };
    const bool is_small = __any_sync(ALL_LANES, k < i && rough_size(F[k][k]) < PIVOT_THRESHOLD * rough_size(F[k][i]));
    read_pivot();
    if (is_small) {
      for_own_columns(store);
      __syncthreads();
      block.enlarge_pivot(numbers, k);
      __syncthreads();
      for_own_columns(load);
      read_pivot();
    }
    const Value negated = Real(-1) * inverse;
    multipliers = {multipliers.F * negated, multipliers.H0 * negated, multipliers.H1 * negated};
#pragma unroll
    for (int turn = 0; turn < EACH; ++turn) {
      own[turn].F = multiply_add(multipliers.F, in_row[turn], own[turn].F);
      own[turn].H0 = multiply_add(multipliers.H0, in_column[turn], own[turn].H0);
    }
#pragma unroll
    for (int turn = 0; turn < EACH; ++turn) {
      if (is_general) own[turn].H1 = multiply_add(multipliers.H1, in_row[turn], own[turn].H1);
    }
    if (threadIdx.x == 0) pivots[k] = found, inverse_pivots[k] = inverse;
  }
  for (int j = warp; j < n && i < n; j += WARPS) {
    lower[j * size + i] = H[0][j][i];
    if (numbers.sides == 2) upper[j * size + i] = H[1][j][i];
  }
}
#endif

// Multiply a tile under the block of pivots by the other side's H.
FRONT_KERNEL finish_block(Tree tree, Numbers numbers, Work work, Phase phase) {
  const Place place(tree, numbers, work, phase, numbers.sides);
  const auto& [task, front, copy, side] = static_cast<const FrontTask&>(place);
  const int64 size = front.size, rows = size - task.row;
  const int n = min(int64(PIVOT_BLOCK), front.width - phase.pivot);
  Value* own = numbers.panel(copy, side, front) + phase.pivot * size + task.row;
  const Value* H = numbers.panel(copy, 1 - side, front) + phase.pivot * (size + 1);
  Tile tile;
  tile.add_product(
      rows, n, n, [=](int i, int k) { return own[k * size + i]; },
      [=](int j, int k) { return numbers.mirrored(H[j * size + k]); });
  tile.for_each([=](int i, int j, Value entry) {
    if (i < rows && j < n) own[j * size + i] = entry;
  });
}

FRONT_KERNEL update_pivot_columns(Tree tree, Numbers numbers, Work work, Phase phase) {
  const Place place(tree, numbers, work, phase, numbers.sides);
  Value* panel = numbers.panel(place.copy, place.side, place.front);
  const int64 size = place.front.size;
  const int64 after = phase.pivot + PIVOT_BLOCK, within = after % UPDATED_TOGETHER;
  const int64 end = within ? min(place.front.width, after - within + UPDATED_TOGETHER) : place.front.width;
  const int count = within ? PIVOT_BLOCK : UPDATED_TOGETHER;
  FrontTile tile;
  tile.eliminate(tree, numbers, place, after - count, count, end);
  tile.for_lower(place, end, [=](int64 i, int64 j, Value sum) { panel[j * size + i] = panel[j * size + i] + sum; });
}

FRONT_KERNEL form_update_matrix(Tree tree, Numbers numbers, Work work, Phase phase) {
  const Place place(tree, numbers, work, phase, numbers.sides);
  const int64 width = place.front.width, size = place.front.size;
  const int64 below = size - width;
  Value* update = place.updates + work.places[place.task.front];
  FrontTile tile;
  tile.eliminate(tree, numbers, place, 0, width, size);
  tile.add_children(tree, work, place);
  tile.for_lower(place, size, [=](int64 i, int64 j, Value entry) { update[(j - width) * below + i - width] = entry; });
}
