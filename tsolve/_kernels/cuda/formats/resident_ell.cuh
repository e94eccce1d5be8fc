// Sliced ELL for a loop that stays on the chip. Each block owns a run of rows, and keeps in its shared memory their part
// of every work vector, and a halo with the other blocks' elements that they multiply. A column is stored as its place
// in the halo or, counting on from the halo's end, among the block's own rows.
//
// A thread works on GROUP rows at once. The first HELD pairs of a row's entries stay in its registers, as many more as
// fit stay in shared memory, and the rest are read again in each product. If any are held, a thread has one group, and
// there is no rest.
#pragma once
#include "sliced_ell.cuh"

using Place = unsigned short;

struct ResidentEll : SlicedEll {
  int64 rows, halo, vectors, pairs;  // What each block's shared memory has room for.
  const Place* places;               // One beside each value.
  const int *halo_starts, *halo_rows;
  const bool* is_in_a_halo;
};

// The parts of a block's shared memory. resident.py adds up the same.
class SharedArrays {
 public:
  using TwoValues = Aligned<Value, 2>;
  struct alignas(8) Extent {
    int start, width;  // Of a slice, in values, and from the block's first.
  };

  const int rows, halo_length, vectors, pairs;

  explicit SharedArrays(const ResidentEll& A)
      : rows(A.rows), halo_length(A.halo), vectors(A.vectors), pairs(A.pairs),
        values_(kept((halo_length + vectors * rows) * int(sizeof(Value)))),
        places_(kept(values_ + pairs * rows * int(sizeof(TwoValues)))),
        halo_rows_(kept(places_ + pairs * rows * 4)) {}

  Value* halo() const { return at<Value>(0); }
  Value* vector(int number) const { return halo() + halo_length + number * rows; }
  TwoValues* values() const { return at<TwoValues>(values_); }
  unsigned* places() const { return at<unsigned>(places_); }
  int* halo_rows() const { return at<int>(halo_rows_); }
  Extent* extents() const { return at<Extent>(halo_rows_ + halo_length * 4); }

 private:
  template <class T>
  static T* at(int bytes) {
    alignas(32) extern __shared__ char memory[];
    return reinterpret_cast<T*>(memory + bytes);
  }

  const int values_, places_, halo_rows_;
};

// A block's rows of the matrix, which it numbers from 0.
class OwnRows {
 public:
  OwnRows(const ResidentEll& A, const Value* values, Index first, int count) : smem_(A) {
    const Slice* slices = A.slices + first / WARP;
    const int64 base = slices->start * BLOCK;
    values_ = values + base + lane(), places_ = A.places + base + lane();
    const auto extent_of = [&](int row) {
      const Slice slice = row < count ? slices[row / WARP] : Slice{};
      return SharedArrays::Extent{int(slice.start * BLOCK - base), int(slice.width * BLOCK)};
    };
#pragma unroll
    for (int j = 0; j < GROUP; ++j) {
#pragma unroll
      for (int pair = 0; pair < HELD; ++pair) held_[j][pair] = two_entries(extent_of(threadIdx.x + j * THREADS), pair);
    }
    for (int row = threadIdx.x; row < count; row += THREADS) {
      const SharedArrays::Extent extent = extent_of(row);
      if (lane() == 0) smem_.extents()[row / WARP] = extent;
#pragma unroll 4
      for (int pair = 0; pair < smem_.pairs; ++pair) {
        const TwoEntries two = two_entries(extent, HELD + pair);
        smem_.values()[pair * smem_.rows + row] = two.values, smem_.places()[pair * smem_.rows + row] = two.places;
      }
    }
  }

  // For each of a group's rows, the sum of its values times x(place). The top byte of the round's number serves as a
  // zero: given a constant, the compiler would unpack all held places before the loop, and run out of registers.
  template <class Gather>
  Each<Value, GROUP> times(Each<int, GROUP> rows, unsigned round, Gather x) const {
    constexpr int DEPTH = sizeof(Value) <= 8 ? 5 : 3;
    Each<Value, GROUP> sums{};
    const auto add = [&](int j, TwoEntries two) {
      const int low = __byte_perm(two.places, round, 0x7710), high = __byte_perm(two.places, round, 0x7732);
      sums.at[j] = sums.at[j] + two.values.all.at[0] * x(low) + two.values.all.at[1] * x(high);
    };

    // The first loads from global memory are in flight while the entries on the chip are summed.
    Stretch<DEPTH> rest[GROUP];
    int next = 2 * smem_.pairs, widest = 0;
    const auto read_on = [&] {
#pragma unroll
      for (int j = 0; j < GROUP; ++j) {
        const SharedArrays::Extent extent = smem_.extents()[rows.at[j] / WARP];
        rest[j] = stretch<DEPTH>(extent, next), widest = max(widest, extent.width);
      }
    };
    if (HELD == 0) read_on();

#pragma unroll
    for (int pair = 0; pair < HELD; ++pair) {
#pragma unroll
      for (int j = 0; j < GROUP; ++j) add(j, held_[j][pair]);
    }
#pragma unroll 2
    for (int at = 0; at < smem_.pairs * smem_.rows; at += smem_.rows) {
#pragma unroll
      for (int j = 0; j < GROUP; ++j) add(j, {smem_.values()[at + rows.at[j]], smem_.places()[at + rows.at[j]]});
    }
    while (HELD == 0 && next < widest) {
#pragma unroll
      for (int k = 0; k < DEPTH; ++k) {
#pragma unroll
        for (int j = 0; j < GROUP; ++j) sums.at[j] = sums.at[j] + rest[j].values[k] * x(rest[j].places[k]);
      }
      if ((next += DEPTH) < widest) read_on();
    }
    return sums;
  }

 private:
  struct TwoEntries {
    SharedArrays::TwoValues values;
    unsigned places;
  };

  template <int N>
  struct Stretch {
    Value values[N];
    unsigned places[N];
  };

  // From global memory. Those past the end of the row are zeros, in the place of the block's first row.
  template <int N>
  Stretch<N> stretch(SharedArrays::Extent extent, int first) const {
    Stretch<N> found;
    const int at = extent.start + first * WARP;
#pragma unroll
    for (int k = 0; k < N; ++k) {
      const bool exists = first + k < extent.width;
      found.values[k] = exists ? load_once(values_ + at + k * WARP) : Value(0);
      found.places[k] = exists ? load_once(places_ + at + k * WARP) : smem_.halo_length;
    }
    return found;
  }

  TwoEntries two_entries(SharedArrays::Extent extent, int pair) const {
    const auto [values, places] = stretch<2>(extent, 2 * pair);
    return {{{values[0], values[1]}}, places[0] | places[1] << 16};
  }

  const SharedArrays smem_;
  const Value* values_;
  const Place* places_;
  TwoEntries held_[GROUP][HELD ? HELD : 1];
};
