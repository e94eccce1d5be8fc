// Exchanges between the lanes of a warp, for values of any type. The whole warp must call each of them.
#pragma once
#include "scalars.cuh"

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = ~0u;

inline int lane() { return threadIdx.x % WARP; }

template <class T, class Move>
T word_by_word(T value, Move move) {
  int words[sizeof(T) / 4];
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (int& word : words) word = move(word);
  memcpy(&value, words, sizeof(T));
  return value;
}

// From a lane of this one's group of `lanes`, counted modulo that.
template <class T>
T from_lane(T value, int source, int lanes = WARP) {
  return word_by_word(value, [=](int word) { return __shfl_sync(ALL_LANES, word, source, lanes); });
}

template <class T>
T from_partner(T value, int distance) {
  return word_by_word(value, [=](int word) { return __shfl_xor_sync(ALL_LANES, word, distance); });
}

// The sum over each group of `lanes` neighbouring lanes, or over every `stride`-th lane of the group. Both are
// powers of two. All lanes of a sum get the same bits.
template <class T>
T warp_sum(T value, int lanes = WARP, int stride = 1) {
  for (int distance = lanes / 2; distance >= stride; distance /= 2) value = value + from_partner(value, distance);
  return value;
}

// Lanes 4k to 4k + 3 get the whole warp's sum of terms.at[k]. Where there are tensor cores, they do it in products with
// ones: row k of a first result gathers the sums over four lanes, and a second adds up each row. If one sum is not finite,
// the others may be NaN.
template <int N>
double sums_in_fours(Doubles<N> terms) {
  static_assert(4 * N <= WARP);
#if __CUDA_ARCH__ >= 800
  const auto add_product = [](Pair<double, double> c, double a, double b) {
    asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+d"(c.first), "+d"(c.second)
                 : "d"(a), "d"(b));
    return c;
  };
  Pair<double, double> fours{};
#pragma unroll
  for (int k = 0; k < N; ++k) fours = add_product(fours, N == 1 || lane() / 4 == k, terms.at[k]);
  return add_product({}, fours.first + fours.second, 1).first;
#else
  const Doubles<N> sums = warp_sum(terms);
  double mine = sums.at[0];
#pragma unroll
  for (int k = 1; k < N; ++k) mine = lane() / 4 == k ? sums.at[k] : mine;
  return mine;
#endif
}

// Lane k of each group of N gets the group's sum of terms[k]. At each step a lane hands over the half of its terms
// that it will not need, so that is N - 1 exchanges and not N log N.
template <int N, class T>
T sum_for_each_lane(T (&terms)[N]) {
#pragma unroll
  for (int half = N / 2; half; half /= 2) {
    const bool keeps_upper = threadIdx.x & half;
#pragma unroll
    for (int k = 0; k < half; ++k) {
      const T lower = terms[k], upper = terms[k + half];
      terms[k] = (keeps_upper ? upper : lower) + from_partner(keeps_upper ? lower : upper, half);
    }
  }
  return terms[0];
}

inline unsigned warp_or(unsigned bits) {
#if __CUDA_ARCH__ >= 800
  return __reduce_or_sync(ALL_LANES, bits);
#else
  for (int distance = WARP / 2; distance; distance /= 2) bits |= __shfl_xor_sync(ALL_LANES, bits, distance);
  return bits;
#endif
}

// Running sums over the lanes, which start afresh at each lane in `heads`. No run is longer than `longest`.
template <class T>
T running_sums(T value, unsigned heads, int longest) {
  const int before = __clz((heads | 1) << (WARP - 1 - lane()));
#pragma unroll
  for (int distance = 1; distance < WARP; distance *= 2) {
    if (distance >= longest) break;
    const T earlier = word_by_word(value, [=](int word) { return __shfl_up_sync(ALL_LANES, word, distance); });
    if (distance <= before) value = value + earlier;
  }
  return value;
}
