// The scales of a factorisation, as `scales_for` in _solvers/direct/multifrontal.py finds them in torch operations.
#include "flat.cuh"

struct Rows {
  const Index *starts, *cols, *order;  // The values are in row-major order if that is null.
  int64 n, entries, lane_bits;
};

struct Scaling {
  const Value* values;
  double* scales;  // (copies, 2, n).
  int64 side;  // Side 1 weights each entry by the scale on side 0. With −1, both sides get the root.
};

FLAT_KERNEL scale_rows(Flat flat, Rows A, Scaling job) {
  const int lanes = 1 << A.lane_bits, part = threadIdx.x & (lanes - 1);
  const int64 row = flat.thread() >> A.lane_bits;
  const Value* values = job.values + flat.system() * A.entries;
  double norm = 0, *scales = job.scales + 2 * flat.system() * A.n;
  if (row < A.n) {
#pragma unroll 4
    for (int64 at = A.starts[row] + part; at < A.starts[row + 1]; at += lanes)
      norm += modulus(values[A.order ? A.order[at] : at]) * (job.side == 1 ? scales[A.cols[at]] : 1);
  }
  norm = warp_sum(norm, lanes);
  if (row >= A.n || part) return;
  if (job.side < 0) scales[row] = scales[A.n + row] = unit_of(sqrt(norm));
  else scales[job.side * A.n + row] = unit_of(norm);
}
