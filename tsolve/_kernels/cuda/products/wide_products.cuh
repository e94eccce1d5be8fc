// What the products with many columns share. Each lane of a group has one column block, and DEPTH gathers in flight.
#pragma once
#include "products.cuh"

constexpr int DEPTH = 8;

// One T from each lane of a warp, for all to read. That takes a quarter of the L1 cache's time that shuffles would.
template <class T>
struct Board {
  static T* all() {
    alignas(16) __shared__ T slots[BLOCK][FLAT_THREADS];
    return slots[0];
  }

  static void post(int line, T mine) { all()[line * FLAT_THREADS + threadIdx.x] = mine; }

  // From DEPTH lanes of this one's group, starting at `first` modulo the group.
  static Each<T, DEPTH> read(int line, int first, int group) {
    constexpr int PACK = 16 / sizeof(T);
    const T* at = all() + line * FLAT_THREADS + (threadIdx.x & -group) + first % group;
    Each<T, DEPTH> found;
#pragma unroll
    for (int k = 0; k < DEPTH; k += PACK) {
      const auto pack = load_together<PACK>(at + k);
      for (int j = 0; j < PACK; ++j) found.at[k + j] = pack.at[j];
    }
    return found;
  }
};

alignas(16) __device__ char zeros[16];

// One lane's column block, in each row of a dense matrix. A lane beyond the last column finds only zeros, so its dot
// products need no mask. Bytes holds the size of a row, and with 32 bits an address takes one instruction.
template <class Bytes>
class Gather {
 public:
  Gather(const Stored* x, int columns, int column)
      : first_(kept(column < columns ? reinterpret_cast<const char*>(x + column) : zeros)),
        stride_(kept(Bytes(column < columns ? columns * sizeof(Stored) : 0))) {}

  Each<Stored> operator[](Index row) const {
    const size_t widened = sizeof(Index) == 4 ? size_t(unsigned(row)) : row;
    return load_together(reinterpret_cast<const Stored*>(first_ + widened * stride_));
  }

 private:
  const char* const first_;
  const Bytes stride_;
};

// The columns are cut into strips of one column block for each lane. A strip counts as a system of its own, so the
// strips run one after another, and one strip of x may fit in a cache where all of x would not.
struct Strip {
  int system, column;

  Strip(Flat flat, const Shape& shape) {
    const int strips = (int(shape.columns) - 1) / (GROUP * COLUMN_BLOCK) + 1;
    system = unsigned(flat.system()) / strips;
    column = (unsigned(flat.system()) % strips * GROUP + threadIdx.x % GROUP) * COLUMN_BLOCK;
  }
};

struct GradientOperands : Operands {
  const Stored* forward_x;
  Stored* values_bar;

  void select(int64 system, const BalancedCsr& A, const Shape& shape) {
    Operands::select(system, A, shape);
    forward_x += system * shape.height * shape.columns, values_bar += system * A.entries;
  }

  // The share of the strip that this column is in. The strips come in their order.
  void add_to_gradient(Index place, int column, Value dot) const {
    values_bar[place] = Stored(column < GROUP * COLUMN_BLOCK ? dot : Value(values_bar[place]) + dot);
  }
};

// start + u^H row.
inline Value add_dot(Value start, Values u, Each<Stored> row) {
  for (int j = 0; j < COLUMN_BLOCK; ++j) start = start + Value(row.at[j]) * conjugate(u.at[j]);
  return start;
}
