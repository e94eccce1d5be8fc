// A preconditioner's sweeps by themselves, and the numeric phases that set one up on patterns that are known.
#include "flat.cuh"
#include "sweeps.cuh"

TEAM_KERNEL apply_sweeps(Crew crew, int64 n, Sweeps M, const Value* given, Value* results) {
  Team team(crew);
  M.apply(crew, team, given + crew.task() * n, results + crew.task() * n);
}

struct Sparse {
  int64 rows, entries;
  const int *starts, *cols;
  Value* values;
};

// The first place from `at` to `end` whose column is not below this one.
inline int first_not_below(const int* __restrict__ cols, int at, int end, int col) {
  while (at < end) {
    const int middle = at + (end - at) / 2;
    if (cols[middle] < col) at = middle + 1;
    else end = middle;
  }
  return at;
}

// C = A B. A group of 2^lane_bits lanes has a row of C, and each lane sums its own entries, so no two write to one.
FLAT_KERNEL multiply_sparse(Flat flat, Sparse a, Sparse b, int64 lane_bits, Sparse c) {
  const int64 row = flat.thread() >> lane_bits;
  if (row >= c.rows) return;
  const Value* __restrict__ left = a.values + flat.system() * a.entries;
  const Value* __restrict__ right = b.values + flat.system() * b.entries;
  const int lanes = 1 << lane_bits, begin = a.starts[row], end = a.starts[row + 1];
  for (int entry = c.starts[row] + (threadIdx.x & (lanes - 1)); entry < c.starts[row + 1]; entry += lanes) {
    const int col = c.cols[entry];
    Value sum(0);
    for (int at = begin; at < end; ++at) {
      const int inner = a.cols[at], last = b.starts[inner + 1];
      const int theirs = first_not_below(b.cols, b.starts[inner], last, col);
      if (theirs < last && b.cols[theirs] == col) sum = sum + left[at] * right[theirs];
    }
    c.values[flat.system() * c.entries + entry] = sum;
  }
}

// Gaussian elimination in place, dropping whatever falls outside the pattern. A warp has a row, and waits for each
// row above that it needs. No wait can last, for the reasons that triangular.cuh gives: the rows come in order of level.
TEAM_KERNEL factor_incompletely(Crew crew, Sparse a, const int* __restrict__ diagonal, const int* __restrict__ order,
                                unsigned* finished) {
  const Team team(crew);
  Value* values = a.values + crew.system() * a.entries;
  finished += crew.system() * a.rows;
  for (int turn = team.warp(); turn < a.rows; turn += team.warps()) {
    const int row = order[turn], end = a.starts[row + 1];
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
