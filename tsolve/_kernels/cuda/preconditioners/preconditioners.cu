// A preconditioner's sweeps by themselves, ILU(0) on a pattern that is known, and small dense inverses.
#include "sweeps.cuh"

TEAM_KERNEL run_sweeps(LaunchDescriptor launch, int64 n, Sweeps M, const Value* given, Value* results) {
  Team team(launch);
  M.apply(launch, team, given + launch.task() * n, results + launch.task() * n);
}

struct Sparse {
  int64 rows, entries;
  const int *starts, *cols;
  Value* values;
};

// Gaussian elimination in place, dropping whatever falls outside the pattern. A warp has a row, and waits for each
// row above that it needs. It cannot deadlock, for the reasons that triangular.cuh gives: rows are in level order.
TEAM_KERNEL factor_incompletely(LaunchDescriptor launch, Sparse a, const int* __restrict__ diagonal,
                                const int* __restrict__ order, unsigned* finished) {
  const Team team(launch);
  Value* values = a.values + launch.system() * a.entries;
  finished += launch.system() * a.rows;
  for (int position = team.warp(); position < a.rows; position += team.warps()) {
    const int row = order[position], end = a.starts[row + 1];
    for (int at = a.starts[row]; at < diagonal[row]; ++at) {
      const int above = a.cols[at], pivot = diagonal[above], their_end = a.starts[above + 1];
      while (!arrivals(finished + above)) {
      }
      const Value multiplier = values[at] / values[pivot];
      __syncwarp();
      if (lane() == 0) values[at] = multiplier;

      // The lanes share out the shorter of the two rows' remainders, and look each entry up in the longer.
      const bool is_ours_shorter = end - at <= their_end - pivot;
      const int first = is_ours_shorter ? at : pivot, last = is_ours_shorter ? end : their_end;
      const int other_first = is_ours_shorter ? pivot : at, other_last = is_ours_shorter ? their_end : end;
      for (int one = first + 1 + lane(); one < last; one += WARP) {
        const int other = first_not_below(a.cols, other_first + 1, other_last, a.cols[one]);
        if (other == other_last || a.cols[other] != a.cols[one]) continue;
        const int ours = is_ours_shorter ? one : other, theirs = is_ours_shorter ? other : one;
        values[ours] = values[ours] - multiplier * values[theirs];
      }
      __syncwarp();
    }
    if (lane() == 0) arrive(finished + row);
  }
}

// Gauss-Jordan elimination in place with partial pivoting, by one block for each n x n matrix.
extern "C" __global__ void __launch_bounds__(THREADS) invert(int64 n, Value* matrices, int* all_swaps) {
  Value* a = matrices + blockIdx.x * n * n;
  int* swaps = all_swaps + blockIdx.x * n;
  for (int k = 0; k < n; ++k) {
    if (threadIdx.x < WARP) {
      double largest = -1;
      int best = k;
      for (int i = k + lane(); i < n; i += WARP) {
        if (const double size = modulus(a[i * n + k]); size > largest) largest = size, best = i;
      }
      for (int distance = WARP / 2; distance; distance /= 2) {
        const double size = __shfl_down_sync(ALL_LANES, largest, distance);
        const int row = __shfl_down_sync(ALL_LANES, best, distance);
        if (size > largest) largest = size, best = row;
      }
      if (lane() == 0) swaps[k] = best;
    }
    __syncthreads();
    const int chosen = swaps[k];
    const Value pivot = a[chosen * n + k];
    __syncthreads();
    for (int j = threadIdx.x; j < n; j += blockDim.x) {
      const Value entry = a[chosen * n + j];
      a[chosen * n + j] = a[k * n + j];
      a[k * n + j] = (j == k ? Value(1) : entry) / pivot;
    }
    __syncthreads();
    for (int i = threadIdx.x / WARP; i < n; i += blockDim.x / WARP) {
      if (i == k) continue;
      const Value multiplier = a[i * n + k];
      __syncwarp();
      for (int j = lane(); j < n; j += WARP) a[i * n + j] = (j == k ? Value(0) : a[i * n + j]) - multiplier * a[k * n + j];
    }
    __syncthreads();
  }
  // The swaps of A's rows are swaps of the inverse's columns, in reverse order.
  for (int i = threadIdx.x; i < n; i += blockDim.x) {
    for (int k = n - 1; k >= 0; --k) {
      const Value entry = a[i * n + k];
      a[i * n + k] = a[i * n + swaps[k]], a[i * n + swaps[k]] = entry;
    }
  }
}
