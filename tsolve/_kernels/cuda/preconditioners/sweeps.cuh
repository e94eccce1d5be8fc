// Run a preconditioner's sweeps from their table, which _kernels/sweeps.py lays out, with a barrier before each.
#pragma once
#include "triangular.cuh"

struct Update {
  int64 base, source;
  double factor;
  const Value* weights;
  const int *starts, *cols;
};

struct Substitution {
  Schedule plan;
  int64 lane_bits, part_bits, wanted_threads, helpers;
};

struct Sweep {
  int64 substitutes, rows, target, side;
  const Value* values;
  int64 entries;
  union {
    Update update;
    Substitution substitution;
  };
};

template <class T>
T* in_global_memory(T* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

struct Sweeps {
  const Sweep* table;
  int64 count, scratch_length;
  Value* scratches;

  // z = M r, with a barrier before and after.
  void apply(const LaunchDescriptor& launch, Team& team, const Value* r, Value* z) const {
    Value* scratch = scratches + launch.task() * scratch_length;
    const auto vector = [=](int64 name) {
      return name == ABSENT ? nullptr : name == GIVEN ? const_cast<Value*>(r) : name == RESULT ? z : scratch + name;
    };
    for (const Sweep* sweep = table; sweep < table + count; ++sweep) {
      const Value* values = sweep->values + launch.system() * sweep->entries;
      Value *target = vector(sweep->target), *side = vector(sweep->side);
      if (sweep->substitutes) {
        substitute(team, sweep->substitution, values, side, target, vector(sweep->substitution.helpers));
      } else {
        const Update own = sweep->update;
        const Value* weights = own.weights ? own.weights + launch.system() * sweep->rows : nullptr;
        update(team, own, sweep->rows, sweep->entries, values, weights, vector(own.base), side, vector(own.source), target);
      }
    }
    team.wait();
  }

 private:
  static constexpr int DEPTH = sizeof(Value) <= 8 ? 6 : 3;

  // A row gets enough lanes to load it in one round, or more on a coarse level, where most threads would be idle.
  static int lane_bits_for(const Team& team, int rows, int64 entries) {
    int bits = 0;
    while (bits < 5 && (int64(rows) << bits) * (int64(rows) << bits < team.threads() / 2 ? 1 : DEPTH) < entries) ++bits;
    return bits;
  }

  // Traffic for each row: its entries with four-byte columns, up to four vector reads and one write.
  static void update(Team& team, const Update& own, int rows, int64 entries, const Value* values, const Value* weights,
                     const Value* base, const Value* side, const Value* source, Value* target) {
    const int bits = lane_bits_for(team, rows, entries), lanes = 1 << bits, part = threadIdx.x & (lanes - 1);
    const int stride = team.threads() >> bits, lead = lane() >> bits;
    const auto extent = [&](int row) {
      if (!entries || row >= rows) return Pair<int, int>{};
      return Pair<int, int>{in_global_memory(own.starts)[row], in_global_memory(own.starts)[row + 1]};
    };
    int row = team.thread() >> bits;
    Pair<int, int> next = extent(row);
    team.wait();
    for (; row - lead < rows; row += stride) {
      const auto [begin, end] = next;
      const bool finishes = row < rows && part == 0;
      next = extent(row + stride);
      const Value start = finishes && base ? in_global_memory(base)[row] : Value(0);
      const Value goal = finishes && side ? in_global_memory(side)[row] : Value(0);
      const Value weight = finishes && weights ? in_global_memory(weights)[row] : Value(1);

      Value sum(0);
      for (int at = begin + part; at < end; at += DEPTH * lanes) {
        int col[DEPTH];
        Value a[DEPTH];
#pragma unroll
        for (int k = 0; k < DEPTH; ++k) {
          const bool exists = at + k * lanes < end;
          col[k] = in_global_memory(own.cols)[exists ? at + k * lanes : at];
          a[k] = exists ? in_global_memory(values)[at + k * lanes] : Value(0);
        }
#pragma unroll
        for (int k = 0; k < DEPTH; ++k) sum = sum + a[k] * in_global_memory(source)[col[k]];
      }
      sum = warp_sum(sum, lanes);
      if (finishes) in_global_memory(target)[row] = start + Real(own.factor) * (weight * (goal - sum));
    }
  }

  // Only some warps of each block take part, since those that wait far ahead slow down the ones that can work.
  static void substitute(Team& team, const Substitution& own, const Value* values, const Value* b, Value* x,
                         Value* helpers) {
    team.wait();
    team.for_each(own.plan.n, [=](Index i) { PolledValue::mark_unsolved(x + i); });
    team.for_each(own.plan.helpers, [=](Index i) { PolledValue::mark_unsolved(helpers + i); });
    team.wait();
    const int blocks = team.threads() / blockDim.x;
    const int of_block = min(int(blockDim.x), int((own.wanted_threads - 1) / (blocks * WARP) + 1) * WARP);
    if (threadIdx.x >= of_block) return;
    const Shape shape{0, 1, own.lane_bits, 0, own.part_bits};
    const int thread = team.thread() / blockDim.x * of_block + threadIdx.x;
    solve_steps(own.plan, shape, thread, blocks * of_block, 0, values, b, x, helpers);
  }
};
