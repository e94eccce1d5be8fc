// From CSR to sliced ELL: the offsets once for each pattern, and the values for each solve.
#include "sliced_ell.cuh"

// One thread for each lane of each slice: call put(slot, row, entry), where entry is -1 for padding.
template <class Put>
void deal_entries(const SlicedEll& A, const Index* starts, int64 s, Put put) {
  const int lane = threadIdx.x % WARP;
  const Slice slice = A.slices[s];
  const Index row = A.row_of(s, lane);
  const bool is_long = s >= A.shared_slices();
  const int64 end = is_long || slice.owners >> lane & 1 ? starts[row + 1] : 0;
  int64 entry = starts[row] + int64(is_long ? lane : 0);
  for (int k = 0; k < slice.width; ++k, entry += is_long ? WARP : 1) {
    put(slice.start + int64(k) * WARP + lane, row, entry < end ? entry : -1);
  }
}

inline int64 global_warp() { return (int64(blockIdx.x) * blockDim.x + threadIdx.x) / WARP; }

extern "C" __global__ void fill_offsets(SlicedEll A, const Index* starts, const Index* cols, Offset* offsets) {
  if (global_warp() >= A.slice_count) return;
  deal_entries(A, starts, global_warp(), [=](int64 slot, Index row, int64 entry) {
    offsets[slot] = entry < 0 ? 0 : cols[entry] - row;
  });
}

extern "C" __global__ void fill_values(SlicedEll A, const Index* __restrict__ starts, int64 systems,
                                       const Value* __restrict__ values, Value* __restrict__ packed) {
  const int64 system = global_warp() / A.slice_count;
  if (system >= systems) return;
  values += system * starts[A.n];
  packed += system * A.padded_entries;
  deal_entries(A, starts, global_warp() % A.slice_count, [=](int64 slot, Index, int64 entry) {
    packed[slot] = entry < 0 ? Value(0) : values[entry];
  });
}
