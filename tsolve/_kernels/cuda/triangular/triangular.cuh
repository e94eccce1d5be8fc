// Synchronisation-free substitution. x starts with all bits set, and a row polls the elements that it needs until they
// change. So each link in a chain of dependencies costs one trip through the cache.
//
// It cannot deadlock: the steps are ordered by level, each warp takes its steps in that order, those that it takes at
// once are of one level, all the team's blocks run at once, and no result, not even a NaN, is stored with all bits set.
#pragma once
#include "team.cuh"

template <class R> struct BitsOf { using type = unsigned; };
template <> struct BitsOf<double> { using type = unsigned long long; };
using Bits = BitsOf<Real>::type;

constexpr int PARTS_OF_VALUE = sizeof(Value) / sizeof(Real);
constexpr Bits UNSOLVED = ~Bits(0);

// A team of one block communicates through its own L1 cache, which is several times nearer than L2.
#if ONE_BLOCK
#define SCOPE "cta"
#else
#define SCOPE "gpu"
#endif

inline void peek(const unsigned* at, unsigned& bits) {
  asm volatile("ld.relaxed." SCOPE ".global.b32 %0, [%1];" : "=r"(bits) : "l"(at) : "memory");
}
inline void peek(const unsigned long long* at, unsigned long long& bits) {
  asm volatile("ld.relaxed." SCOPE ".global.b64 %0, [%1];" : "=l"(bits) : "l"(at) : "memory");
}
inline void post(unsigned* at, unsigned bits) {
  asm volatile("st.relaxed." SCOPE ".global.b32 [%0], %1;" ::"l"(at), "r"(bits) : "memory");
}
inline void post(unsigned long long* at, unsigned long long bits) {
  asm volatile("st.relaxed." SCOPE ".global.b64 [%0], %1;" ::"l"(at), "l"(bits) : "memory");
}

// An element of x that may not be solved yet. The two parts of a complex number arrive separately.
struct PolledValue {
  Bits parts[PARTS_OF_VALUE];

  bool is_missing() const { return parts[0] == UNSOLVED || parts[PARTS_OF_VALUE - 1] == UNSOLVED; }

  void poll(const Value* at) {
    for (int k = 0; k < PARTS_OF_VALUE; ++k) peek(reinterpret_cast<const Bits*>(at) + k, parts[k]);
  }

  Value value() const {
    Value value;
    memcpy(&value, parts, sizeof(Value));
    return value;
  }

  static void mark_unsolved(Value* at) {
    for (int k = 0; k < PARTS_OF_VALUE; ++k) post(reinterpret_cast<Bits*>(at) + k, UNSOLVED);
  }

  static void send(Value* at, Value value) {
    Bits parts[PARTS_OF_VALUE];
    memcpy(parts, &value, sizeof(Value));
    for (int k = 0; k < PARTS_OF_VALUE; ++k) {
      post(reinterpret_cast<Bits*>(at) + k, parts[k] == UNSOLVED ? UNSOLVED >> 1 : parts[k]);
    }
  }
};

// x[row] = (b[row] - the sum over entries from begin to end) / values[pivot]. A negative row is padding.
struct alignas(16) Step {
  Index row, begin, end, pivot;
};

// Rows from n on are helpers, each of which holds minus the sum of a piece of a long row. An entry whose source is
// negative has the value -1, and adds a helper to that row.
struct Schedule {
  int64 n, helpers, step_count;
  const Step* steps;
  const Index *cols, *sources;
};

// A team for each system and each 2^across_bits columns. A step has 2^lane_bits lanes, of which 2^part_bits share out
// its entries for each of the columns.
struct Shape {
  int64 entries, columns, lane_bits, across_bits, part_bits;
};

// One thread's part, on one system's arrays. Returns whether its results and their pivots were finite.
inline bool solve_steps(Schedule plan, Shape shape, int thread, int threads, int64 column,
                        const Value* __restrict__ values, const Value* b, Value* x, Value* helpers) {
  constexpr int DEPTH = ENTRIES_AT_ONCE;
  const int across = 1 << shape.across_bits, parts = 1 << shape.part_bits;
  const int part = (lane() & ((1 << shape.lane_bits) - 1)) >> shape.across_bits;
  const int64 columns = shape.columns;
  b += column, x += column, helpers += column - plan.n * columns;
  const auto place_of = [=](Index row) { return (row < plan.n ? x : helpers) + row * columns; };

  bool is_sound = true;
  for (int64 s = thread >> shape.lane_bits; s < plan.step_count; s += threads >> shape.lane_bits) {
    const Step step = plan.steps[s];
    const bool is_live = step.row >= 0 && column < columns && part < parts, finishes = is_live && part == 0;
    Value rest(0), pivot(step.pivot == UNIT_PIVOT ? 1 : 0);
    if (finishes && step.row < plan.n) rest = b[step.row * columns];
    if (finishes && step.pivot >= 0) pivot = values[step.pivot];

    Value sum(0);
    for (Index at = step.begin + part; at < (is_live ? step.end : 0); at += DEPTH * parts) {
      Value a[DEPTH];
      const Value* needed[DEPTH];
      PolledValue polled[DEPTH];
#pragma unroll
      for (int k = 0; k < DEPTH; ++k) {
        const bool exists = at + k * parts < step.end;
        const Index source = exists ? plan.sources[at + k * parts] : -1;
        needed[k] = place_of(exists ? plan.cols[at + k * parts] : 0);
        a[k] = source >= 0 ? values[source] : Value(-1);
        polled[k] = {exists ? UNSOLVED : 0};
      }
      for (bool waiting = true; waiting;) {
#pragma unroll
        for (int k = 0; k < DEPTH; ++k) {
          if (polled[k].is_missing()) polled[k].poll(needed[k]);
        }
        waiting = false;
#pragma unroll
        for (int k = 0; k < DEPTH; ++k) waiting |= polled[k].is_missing();
      }
#pragma unroll
      for (int k = 0; k < DEPTH; ++k) sum = sum + a[k] * polled[k].value();
    }
    sum = warp_sum(sum, across * parts, across);
    if (finishes) {
      const Value result = (rest - sum) / pivot;
      PolledValue::send(place_of(step.row), result);
      is_sound &= is_finite(result) && is_finite(pivot);
    }
    __syncwarp();
  }
  return is_sound;
}
