// Substitution in one launch, and the analysis that orders its rows.
#include "triangular.cuh"

TEAM_KERNEL substitute(LaunchDescriptor launch, Schedule plan, Shape shape, const Value* __restrict__ values,
                       const Value* __restrict__ b, Value* x, Value* helpers, double* status) {
  const Team team(launch);
  const int64 system = launch.system(), first = system * plan.n * shape.columns, across = 1 << shape.across_bits;
  const int64 column = launch.task_of_system() * across + (lane() & (across - 1));
  values += system * shape.entries, helpers += system * plan.helpers * shape.columns;
  if (!solve_steps(plan, shape, team.thread(), team.threads(), column, values, b + first, x + first, helpers)) {
    *status = NON_FINITE;
  }
}

// Each row's distance from the end of the longest chain that it is in, by Kahn's algorithm from the last rows back.
// `dependants` counts the rows that need each row. One block does it, since levels are mostly narrow.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    rank_rows(int64 n, int64 part_bits, const Index* __restrict__ begins, const Index* __restrict__ ends,
              const Index* __restrict__ cols, unsigned long long* dependants, Index* queue, Index* heights) {
  __shared__ unsigned long long queued;
  if (threadIdx.x == 0) queued = 0;
  __syncthreads();
  for (int64 row = threadIdx.x; row < n; row += blockDim.x) {
    if (dependants[row] == 0) queue[atomicAdd(&queued, 1)] = row;
  }
  const int parts = 1 << part_bits;
  for (int64 first = 0, height = 0; first < n; ++height) {
    __syncthreads();
    const int64 last = queued;
    __syncthreads();
    for (int64 k = first + (threadIdx.x >> part_bits); k < last; k += blockDim.x >> part_bits) {
      const Index row = queue[k];
      if (threadIdx.x % parts == 0) heights[row] = height;
      for (Index at = begins[row] + threadIdx.x % parts; at < ends[row]; at += parts) {
        if (atomicAdd(dependants + cols[at], -1ull) == 1) queue[atomicAdd(&queued, 1)] = cols[at];
      }
    }
    first = last;
  }
}
