// Run a preconditioner's sweeps from their table, which _kernels/sweeps.py lays out, with a barrier before each.
#pragma once
#include "tiles.cuh"
#include "triangular.cuh"

// An update's code is the size of its tiles.
enum Code : int64 { SUBSTITUTION = 0, DENSE_PRODUCT = -1, GATHER = -2, SCATTER = -3 };

struct Update {
  int64 base, side;
  double factor, side_factor;
  const int *starts, *cols;
  int64 tiles;
};

struct Substitution {
  Schedule plan;
  int64 lane_bits, part_bits, wanted_threads, helpers;
};

struct Indexing {
  const int* indices;
  int64 finds_unit;
};

struct Sweep {
  int64 code, rows, target, source;
  const void* values;
  int64 numbers;
  union {
    Update update;
    Substitution substitution;
    Indexing indexing;
  };

  template <class T>
  const T* values_of(int64 system) const {
    return static_cast<const T*>(values) + system * numbers;
  }
};

template <class T>
T* in_global_memory(T* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

struct Sweeps {
  const Sweep* table;
  int64 count, scratch_length;
  Scratch* scratches;

  // z = M r, with a barrier before and after.
  void apply(const LaunchDescriptor& launch, Team& team, const Value* r, Value* z) const {
    constexpr bool IS_MIXED = sizeof(Scratch) < sizeof(Value);
    Scratch* scratch = scratches + launch.task() * scratch_length;
    const auto vector = [=](int64 name) -> Scratch* {
      if (!IS_MIXED && name == GIVEN) return reinterpret_cast<Scratch*>(const_cast<Value*>(r));
      if (!IS_MIXED && name == RESULT) return reinterpret_cast<Scratch*>(z);
      return name == ABSENT ? nullptr : scratch + name;
    };
    const int64 system = launch.system();
    double unit = 1;
    for (const Sweep* sweep = table; sweep < table + count; ++sweep) {
      const int code = sweep->code, rows = sweep->rows;
      Scratch *target = vector(sweep->target), *source = vector(sweep->source);
      if (code > 0) {
        const Update own = sweep->update;
        const Operands operands{sweep->values_of<Scratch>(system), source, vector(own.base), vector(own.side), target};
        if (code == 1) update<1>(team, own, rows, operands);
        else if (code == 2) update<2>(team, own, rows / 2, operands);
        else update<3>(team, own, rows / 3, operands);
      } else if (code == DENSE_PRODUCT) {
        dense_product(team, rows, sweep->values_of<Wide>(system), source, target);
      } else if (code == GATHER) {
        unit = gather(team, sweep->indexing, rows, sweep->values_of<double>(system), r, target);
      } else if (code == SCATTER) {
        scatter(team, sweep->indexing, rows, sweep->values_of<double>(system), 1 / unit, source, z);
      } else if constexpr (!IS_MIXED) {
        const Substitution& own = sweep->substitution;
        const auto as_values = [](Scratch* vector) { return reinterpret_cast<Value*>(vector); };
        substitute(team, own, sweep->values_of<Value>(system), as_values(source), as_values(target),
                   as_values(vector(own.helpers)));
      }
    }
    team.wait();
  }

 private:
  using Factor = decltype(real_part(Scratch()));

  struct Operands {
    const Scratch *values, *source, *base, *side;
    Scratch* target;
  };

  // A row gets enough lanes to load it in one round, or more on a coarse level, where most threads would be idle.
  static int lane_bits_for(const Team& team, int rows, int64 tiles, int depth, int bits) {
    while (bits < 5 && (int64(rows) << bits) * (int64(rows) << bits < team.threads() / 2 ? 1 : depth) < tiles) ++bits;
    return bits;
  }

  // Traffic for each tile: its numbers and a four-byte column. For each row: up to three vector reads and one write.
  template <int SIZE>
  static void update(Team& team, const Update& own, int rows, const Operands& at_hand) {
    constexpr int BYTES = SIZE * SIZE * sizeof(Scratch), DEPTH = BYTES <= 8 ? 6 : BYTES <= 16 ? 3 : BYTES <= 36 ? 2 : 1;
    const int bits = lane_bits_for(team, rows, own.tiles, DEPTH, SIZE - 1), lanes = 1 << bits;
    const int part = threadIdx.x & (lanes - 1), stride = team.threads() >> bits, lead = lane() >> bits;
    const auto extent = [&](int row) {
      if (row >= rows) return Pair<int, int>{};
      return Pair<int, int>{in_global_memory(own.starts)[row], in_global_memory(own.starts)[row + 1]};
    };
    int row = team.thread() >> bits;
    Pair<int, int> next = extent(row);
    team.wait();
    for (; row - lead < rows; row += stride) {
      const auto [begin, end] = next;
      const bool finishes = row < rows && part < SIZE;
      const int i = row * SIZE + part;
      next = extent(row + stride);
      const Scratch base = finishes && at_hand.base ? in_global_memory(at_hand.base)[i] : Scratch(0);
      const Scratch side = finishes && at_hand.side ? in_global_memory(at_hand.side)[i] : Scratch(0);

      Scratch sums[SIZE] = {};
      for (int at = begin + part; at < end; at += DEPTH * lanes) {
        int col[DEPTH];
        Scratch a[DEPTH][SIZE * SIZE];
#pragma unroll
        for (int d = 0; d < DEPTH; ++d) {
          const bool exists = at + d * lanes < end;
          const Scratch* numbers = in_global_memory(at_hand.values) + first_of_tile<SIZE>(at + d * lanes);
          col[d] = in_global_memory(own.cols)[exists ? at + d * lanes : at];
#pragma unroll
          for (int k = 0; k < SIZE * SIZE; ++k) a[d][k] = exists ? numbers[k * WARP] : Scratch(0);
        }
#pragma unroll
        for (int d = 0; d < DEPTH; ++d) {
#pragma unroll
          for (int j = 0; j < SIZE; ++j) {
            const Scratch x = in_global_memory(at_hand.source)[col[d] * SIZE + j];
#pragma unroll
            for (int k = 0; k < SIZE; ++k) sums[k] = multiply_add(a[d][k * SIZE + j], x, sums[k]);
          }
        }
      }
      Scratch sum = warp_sum(sums[0], lanes);
#pragma unroll
      for (int k = 1; k < SIZE; ++k) {
        const Scratch other = warp_sum(sums[k], lanes);
        sum = part == k ? other : sum;
      }
      if (finishes) in_global_memory(at_hand.target)[i] = base + (Factor(own.side_factor) * side + Factor(own.factor) * sum);
    }
  }

  static void dense_product(Team& team, int n, const Wide* values, const Scratch* source, Scratch* target) {
    team.wait();
    for (int row = team.warp(); row < n; row += team.warps()) {
      Wide sum(0);
#pragma unroll 4
      for (int k = lane(); k < n; k += WARP) sum = multiply_add(values[int64(row) * n + k], widen(source[k]), sum);
      sum = warp_sum(sum);
      if (lane() == 0) target[row] = Scratch(sum);
    }
  }

  static double gather(Team& team, Indexing own, int n, const double* scales, const Value* source, Scratch* target) {
    const auto fetch = [=](Index i) {
      const int at = own.indices ? own.indices[i] : int(i);
      return Pair<double, Value>{scales[i], at < 0 ? Value(0) : source[at]};
    };
    double unit = 1, magnitude = 0;
    team.wait();
    if (own.finds_unit) {
      team.for_each<4>(n, fetch, [&](Index, Pair<double, Value> its) { magnitude += its.first * modulus(widen(its.second)); });
      unit = unit_of(team.sum(magnitude) / n);
    }
    team.for_each<4>(n, fetch, [=](Index i, Pair<double, Value> its) { target[i] = Scratch(unit * its.first * widen(its.second)); });
    return unit;
  }

  static void scatter(Team& team, Indexing own, int n, const double* scales, double factor, const Scratch* source,
                      Value* target) {
    team.wait();
    team.for_each<4>(
        n, [=](Index i) { return Pair<Wide, int>{scales[i] * widen(source[i]), own.indices ? own.indices[i] : int(i)}; },
        [=](Index, Pair<Wide, int> its) {
          if (its.second >= 0) target[its.second] = Value(factor * its.first);
        });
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
