// Flagged messages between blocks, as in NCCL's LL protocol. Every eight bytes hold four of data and a flag, which is
// the number of the round. Eight-byte stores are atomic, so a reader needs no fence: it polls until all flags match.
//
// That takes one trip through the L2 cache. Storing, fencing, counting arrivals and then loading takes three.
#pragma once
#include "column_block.cuh"

template <class T>
class alignas(sizeof(T) == 4 ? 8 : 16) FlaggedMessage {
 public:
  // Rounds count from 1, in memory that starts as zeros.
  void send(T value, unsigned round) {
    unsigned parts[WORDS];
    memcpy(parts, &value, sizeof(T));
    const auto word = [&](int k) { return Word(round) << 32 | parts[k]; };
    if constexpr (WORDS == 1) {
      asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(words_), "l"(word(0)) : "memory");
    } else {
#pragma unroll
      for (int k = 0; k < WORDS; k += 2) {
        asm volatile("st.relaxed.gpu.global.v2.b64 [%0], {%1, %2};" ::"l"(words_ + k), "l"(word(k)), "l"(word(k + 1))
                     : "memory");
      }
    }
  }

  // A copy of what is there now.
  FlaggedMessage poll() const {
    FlaggedMessage seen;
    if constexpr (WORDS == 1) {
      asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(seen.words_[0]) : "l"(words_) : "memory");
    } else {
#pragma unroll
      for (int k = 0; k < WORDS; k += 2) {
        asm volatile("ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2];"
                     : "=l"(seen.words_[k]), "=l"(seen.words_[k + 1])
                     : "l"(words_ + k)
                     : "memory");
      }
    }
    return seen;
  }

  // Zero if all of it is from that round.
  unsigned flag_mismatch(unsigned round) const {
    unsigned bits = 0;
#pragma unroll
    for (int k = 0; k < WORDS; ++k) bits |= unsigned(words_[k] >> 32) ^ round;
    return bits;
  }

  T value() const {
    unsigned parts[WORDS];
#pragma unroll
    for (int k = 0; k < WORDS; ++k) parts[k] = words_[k];
    T value;
    memcpy(&value, parts, sizeof(T));
    return value;
  }

 private:
  using Word = unsigned long long;
  static constexpr int WORDS = sizeof(T) / 4;

  Word words_[WORDS];
};

// Latencies in cycles on an H100. Polling for a message in flight delays it, so a reader pauses first.
constexpr unsigned HALO_TRIP = 300, SUM_TRIP = 650;

inline void pause(unsigned cycles) {
  for (const unsigned start = clock(); unsigned(clock()) - start < cycles;) {
  }
}

// Poll the messages at address(first + k stride) together, where `first` is below `end`. Indices past the end repeat
// the first, because any branch would make the compiler serialise the loads.
template <int DEPTH, class Address>
auto await(int first, int end, int stride, unsigned round, Address address) {
  decltype(address(0)) at[DEPTH];
  decltype(address(0)->poll()) seen[DEPTH];
#pragma unroll
  for (int k = 0; k < DEPTH; ++k) at[k] = address(first + k * stride < end ? first + k * stride : first);
  for (unsigned late = 1; late;) {
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) seen[k] = at[k]->poll();
    late = 0;
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) late |= seen[k].flag_mismatch(round);
  }
  Each<decltype(seen->value()), DEPTH> values;
#pragma unroll
  for (int k = 0; k < DEPTH; ++k) values.at[k] = seen[k].value();
  return values;
}

// For k from `first` to below `end` in strides, wait for the message at address(k), and call take(k, its value).
template <int DEPTH, class Address, class Take>
void collect(int first, int end, int stride, unsigned round, Address address, Take take) {
#pragma unroll 1
  for (; first < end; first += DEPTH * stride) {
    const auto values = await<DEPTH>(first, end, stride, round, address);
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) {
      if (first + k * stride < end) take(first + k * stride, values.at[k]);
    }
  }
}
