// A loop's team and vectors, in global memory. resident_loop.cuh has the same on the chip.
#pragma once
#include "storage.cuh"

// One of the loop's own vectors for each column of the column block, interleaved so that they move 16 bytes at a time.
struct Work {
  static constexpr int PACK = COLUMN_BLOCK * sizeof(Value) < 16 ? COLUMN_BLOCK : 16 / sizeof(Value);
  Value* data;
  int64 n;

  Values operator[](Index i) const {
    Values row;
#pragma unroll
    for (int j = 0; j < COLUMN_BLOCK; j += PACK) {
      const auto pack = load_together<PACK>(data + j * n + int64(i) * PACK);
      for (int k = 0; k < PACK; ++k) row.at[j + k] = pack.at[k];
    }
    return row;
  }

  void put(Index i, Values row) const {
#pragma unroll
    for (int j = 0; j < COLUMN_BLOCK; j += PACK) {
      Each<Value, PACK> pack;
      for (int k = 0; k < PACK; ++k) pack.at[k] = row.at[j + k];
      store_together(data + j * n + int64(i) * PACK, pack);
    }
  }
};

// x - alpha y, which is worked out wherever it is read.
struct Difference {
  Work x, y;
  Real alpha;

  Values operator[](Index i) const { return x[i] - alpha * y[i]; }
};

class LoopTeam : public Team {
 public:
  LoopTeam(const LaunchDescriptor& launch, const Matrix& A, const Value* values, Value* work)
      : Team(launch), A_(A), values_(in_register(values)), work_(work) {}

  Work vector(int number) const { return {in_register(work_ + number * COLUMN_BLOCK * A_.n), A_.n}; }

  // All blocks see the vectors where they are, from one launch to the next too.
  void restore_vectors() const {}
  void save_vectors() const {}
  void announce(Work) const {}

  void put_subtrahend(Work y, Index i, Values y_i) const { y.put(i, y_i); }

  template <class Terms>
  auto sum_before_subtracting(Terms terms) {
    return sum(terms);
  }

  Difference subtract(Work x, Real alpha, Work y) const { return {x, y, alpha}; }

  // For each row i, call finish(i, fetch(i), (A x)[i]).
  template <class Vector, class Fetch, class Finish>
  void multiply(Vector x, Fetch fetch, Finish finish) {
    ::multiply(*this, A_, values_, x, fetch, finish);
  }

 private:
  const Matrix& A_;
  const Value* const values_;
  Value* const work_;
};
