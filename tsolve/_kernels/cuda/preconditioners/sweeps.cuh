// Run a preconditioner's sweeps from their table, with a barrier before each.
#pragma once
#include "update.cuh"

struct Sweeps {
  const Sweep* table;
  int64 count, scratch_length;
  Scratch* scratches;

  // z = M r, with a barrier before and after.
  void apply(const LaunchDescriptor& launch, Team& team, const Value* r, Value* z) const {
    if (threadIdx.x == 0) call() = {table + count, r, z, scratches + launch.task() * scratch_length, int(launch.system())};
    __syncthreads();
    team.catch_up_with(run(team, table));
  }

 private:
  static constexpr bool IS_MIXED = sizeof(Scratch) < sizeof(Value);

  // An update needs all of a thread's registers. So what lasts from one sweep to the next is in shared memory.
  struct Call {
    const Sweep* end;
    const Value* r;
    Value* z;
    Scratch* scratch;
    int system;
    double unit;

    Scratch* vector(int64 name) const {
      if (!IS_MIXED && name == GIVEN) return reinterpret_cast<Scratch*>(const_cast<Value*>(r));
      if (!IS_MIXED && name == RESULT) return reinterpret_cast<Scratch*>(z);
      return name == ABSENT ? nullptr : scratch + name;
    }
  };

  static Call& call() {
    __shared__ Call shared;
    return shared;
  }

  // For the same reason this is not inlined into a Krylov loop.
  static __noinline__ Team run(Team team, const Sweep* sweep) {
    Call& its = call();
    if (threadIdx.x == 0) its.unit = 1;
    for (; sweep < its.end; ++sweep) {
      const int code = sweep->code, rows = sweep->rows, system = its.system;
      Scratch *target = its.vector(sweep->target), *source = its.vector(sweep->source);
      if (code > 0) {
        const Vectors vectors{source, its.vector(sweep->update.base), its.vector(sweep->update.side), target};
        if (code == 1) update<1>(team, sweep, system, vectors);
        else if (code == 2) update<2>(team, sweep, system, vectors);
        else update<3>(team, sweep, system, vectors);
      } else if (code == DENSE_PRODUCT) {
        dense_product(team, rows, sweep->values_of<Wide>(system), source, target);
      } else if (code == GATHER) {
        const double unit = gather(team, sweep->indexing, rows, sweep->values_of<double>(system), its.r, target);
        if (threadIdx.x == 0) its.unit = unit;
      } else if (code == SCATTER) {
        team.wait();
        scatter(team, sweep->indexing, rows, sweep->values_of<double>(system), 1 / its.unit, source, its.z);
      } else if constexpr (!IS_MIXED) {
        const Substitution& own = sweep->substitution;
        const auto as_values = [](Scratch* vector) { return reinterpret_cast<Value*>(vector); };
        substitute(team, own, sweep->values_of<Value>(system), as_values(source), as_values(target),
                   as_values(its.vector(own.helpers)));
      }
    }
    team.wait();
    return team;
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
    const auto finish = [&](Index i, Pair<double, Value> its) {
      const Wide scaled = unit * its.first * widen(its.second);
      target[i] = Scratch(scaled), magnitude += modulus(scaled);
    };
    team.wait();
    team.for_each<4>(n, fetch, finish);
    if (!own.finds_unit) return unit;
    // Where 1 is near enough, that pass was the only one.
    if (const double found = unit_of(team.sum(magnitude) / n); found > 0x1p40 || found < 0x1p-20) {
      unit = found;
      team.for_each<4>(n, fetch, finish);
    }
    return unit;
  }

  static void scatter(Team& team, Indexing own, int n, const double* scales, double factor, const Scratch* source,
                      Value* target) {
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
