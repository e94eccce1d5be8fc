// Kernels with a result for each entry. They share out entries, not rows, so they are balanced on any pattern.
#include "flat.cuh"

FLAT_KERNEL sum_runs(Flat flat, int64 entries, int64 run_count, const Stored* __restrict__ values,
                     const Index* __restrict__ order, const Index* __restrict__ runs, Stored* __restrict__ sums) {
  const int64 run = flat.thread();
  if (run >= run_count) return;
  Value sum(0);
  for (Index at = runs[run]; at < runs[run + 1]; ++at) sum = sum + Value(values[flat.system() * entries + order[at]]);
  sums[flat.system() * run_count + run] = Stored(sum);
}

struct Positions {
  int64 count;
  const Index *rows, *cols;
};

struct Factors {
  int64 height, width, columns;
  const Stored *u, *v;
};

// For a few columns, which a group of 2^lane_bits threads shares out.
FLAT_KERNEL sample(Flat flat, Positions entries, Factors given, int64 lane_bits, Stored* __restrict__ result) {
  const int lanes = 1 << lane_bits, own_lane = threadIdx.x & (lanes - 1);
  const int64 group = flat.thread() >> lane_bits, at = min(group, entries.count - 1);
  const Stored* u = given.u + (flat.system() * given.height + entries.rows[at]) * given.columns;
  const Stored* v = given.v + (flat.system() * given.width + entries.cols[at]) * given.columns;
  Value sum(0);
  for (int column = own_lane * COLUMN_BLOCK; column < given.columns; column += lanes * COLUMN_BLOCK) {
    const Values u_row = cast<Value>(load_together(u + column)), v_row = cast<Value>(load_together(v + column));
    for (int j = 0; j < COLUMN_BLOCK; ++j) sum = sum + u_row.at[j] * conjugate(v_row.at[j]);
  }
  sum = warp_sum(sum, lanes);
  if (own_lane == 0 && group == at) result[flat.system() * entries.count + at] = Stored(sum);
}

struct Sparse {
  int64 entries;
  const Index *starts, *cols;
  const Stored* values;
};

struct Row {
  Index begin, end;
  const Index* cols;
  const Stored* values;

  Row(Sparse matrix, int64 system, Index row)
      : begin(matrix.starts[row]), end(matrix.starts[row + 1]), cols(matrix.cols),
        values(matrix.values + system * matrix.entries) {}

  // Drop the entries before this column, and say whether the next one is in it.
  bool skip_to(Index col) {
    for (Index high = end; begin < high;) {
      const Index middle = begin + (high - begin) / 2;
      if (cols[middle] < col) begin = middle + 1;
      else high = middle;
    }
    return begin < end && cols[begin] == col;
  }
};

// The dot product of two sparse rows: a group shares out the shorter one's entries, and looks each up in the longer.
FLAT_KERNEL sample_sparse(Flat flat, Positions entries, Sparse u, Sparse v, int64 lane_bits, Stored* __restrict__ result) {
  const int lanes = 1 << lane_bits, own_lane = threadIdx.x & (lanes - 1);
  const int64 group = flat.thread() >> lane_bits, at = min(group, entries.count - 1);
  const Row of_u(u, flat.system(), entries.rows[at]), of_v(v, flat.system(), entries.cols[at]);
  const bool u_is_shorter = of_u.end - of_u.begin <= of_v.end - of_v.begin;
  const Row shorter = u_is_shorter ? of_u : of_v;
  Row longer = u_is_shorter ? of_v : of_u;
  Value sum(0);
  for (Index k = shorter.begin + own_lane; k < shorter.end; k += lanes) {
    if (longer.skip_to(shorter.cols[k])) sum = sum + Value(shorter.values[k]) * conjugate(Value(longer.values[longer.begin]));
  }
  sum = warp_sum(u_is_shorter ? sum : conjugate(sum), lanes);
  if (own_lane == 0 && group == at) result[flat.system() * entries.count + at] = Stored(sum);
}
