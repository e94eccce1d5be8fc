// Products that read values as they are, without packing them first. Each sum has a fixed order.
#include "scalars.cuh"

inline int64 global_thread() { return int64(blockIdx.x) * blockDim.x + threadIdx.x; }

extern "C" __global__ void sum_runs(int64 systems, int64 entries, int64 run_count, const Value* __restrict__ values,
                                    const Index* __restrict__ order, const Index* __restrict__ runs,
                                    Value* __restrict__ sums) {
  const int64 system = global_thread() / run_count, run = global_thread() % run_count;
  if (system >= systems) return;
  Value sum(0);
  for (Index at = runs[run]; at < runs[run + 1]; ++at) sum = sum + values[system * entries + order[at]];
  sums[global_thread()] = sum;
}

struct Sizes {
  int64 systems, height, width, entries, columns;
};

// `lanes` threads share a row. Neighbours among them take neighbouring columns of x, `across` at a time, and the
// rest of the group splits the row's entries.
extern "C" __global__ void product(Sizes size, int64 lanes, int64 across, const Index* __restrict__ starts,
                                   const Index* __restrict__ cols, const Value* __restrict__ values,
                                   const Value* __restrict__ x, Value* __restrict__ y) {
  const int64 group = global_thread() / lanes, system = group / size.height, row = group % size.height;
  const bool is_live = system < size.systems;
  const int lane = threadIdx.x % int(lanes), part = lane / int(across), parts = int(lanes) / int(across);
  const int64 begin = starts[row], end = is_live ? starts[row + 1] : 0;
  values += system * size.entries, x += system * size.width * size.columns;
  for (int64 first = 0; first < size.columns; first += across) {
    const int64 column = first + lane % int(across);
    Value sum(0);
    if (column < size.columns) {
#pragma unroll 4
      for (int64 at = begin + part; at < end; at += parts) sum = sum + values[at] * x[cols[at] * size.columns + column];
    }
    sum = warp_sum(sum, lanes, across);
    if (is_live && part == 0 && column < size.columns) y[group * size.columns + column] = sum;
  }
}

// `lanes` threads share an entry, and split the columns of u and v.
extern "C" __global__ void sampled_product(Sizes size, int64 lanes, const Index* __restrict__ rows,
                                           const Index* __restrict__ cols, const Value* __restrict__ u,
                                           const Value* __restrict__ v, Value* __restrict__ result) {
  const int64 group = global_thread() / lanes, system = group / size.entries, at = group % size.entries;
  const bool is_live = system < size.systems;
  const int lane = threadIdx.x % int(lanes);
  u += (system * size.height + rows[at]) * size.columns, v += (system * size.width + cols[at]) * size.columns;
  Value sum(0);
  if (is_live) {
    for (int64 column = lane; column < size.columns; column += lanes) sum = sum + u[column] * conjugate(v[column]);
  }
  sum = warp_sum(sum, lanes);
  if (is_live && lane == 0) result[group] = sum;
}
