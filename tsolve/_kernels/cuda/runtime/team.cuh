// A team is the blocks that work on one task together: the whole grid for one large system, a single block for
// each of many small ones, or anything between. A kernel is written once, for a thread of a team.
//
// A task is one column block of one system. A block has at most THREADS threads, and exactly that many if ONE_BLOCK.
#pragma once
#include "column_block.cuh"

#define TEAM_KERNEL extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_AT_ONCE)

// How one launch divides its tasks among teams. It is the first argument of every TEAM_KERNEL.
struct LaunchDescriptor {
  int64 tasks;
  int64 tasks_per_system;
  int64 blocks_per_team;
  // Zeroed memory for teams of several blocks, which must be launched cooperatively. Each team has a counter in
  // a cache line of its own, then two sets of one partial sum for each block and column.
  char* reduction_buffers;
  int64 buffer_bytes;
  char* scratch;  // For the matrix's own use.
  int64 first_task;  // Of this wave. Only resident loops run in more than one.

  int64 team() const { return ONE_BLOCK ? blockIdx.x : blockIdx.x / unsigned(blocks_per_team); }
  int64 task() const { return RESIDENT ? first_task + team() : team(); }
  int64 system() const { return unsigned(task()) / unsigned(tasks_per_system); }
  int64 task_of_system() const { return task() - system() * tasks_per_system; }

  // Write this task's column of a (rows, tasks) table.
  template <int N>
  void report(double* table, int first_row, Doubles<N> numbers) const {
    for (int k = 0; k < N; ++k) table[(first_row + k) * tasks + task()] = numbers.at[k];
  }
};

inline void arrive(unsigned* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

inline unsigned arrivals(const unsigned* counter) {
  unsigned count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

// A small or resident team has registers to spare, and its speed is set by the number of instructions.
template <class T> T* in_register(T* pointer) { return ONE_BLOCK || RESIDENT ? kept(pointer) : pointer; }

static_assert(!ONE_BLOCK || COLUMN_BLOCK == 1);

class Team {
 public:
  explicit Team(const LaunchDescriptor& launch)
      : blocks_(ONE_BLOCK ? 1 : launch.blocks_per_team),
        block_(blockIdx.x % blocks_),
        buffer_(launch.reduction_buffers + launch.team() * launch.buffer_bytes) {}

  int thread() const { return block_ * blockDim.x + threadIdx.x; }
  int threads() const { return ONE_BLOCK ? THREADS : blocks_ * blockDim.x; }
  int warp() const { return thread() / WARP; }
  int warps() const { return threads() / WARP; }
  bool leads() const { return thread() == 0; }

  // Every write before it is seen by the whole team after it.
  void wait() {
    __syncthreads();
    if (blocks_ == 1) return;
    ++barriers_;
    if (threadIdx.x == 0) sync_blocks();
    __syncthreads();
  }

  // After a copy of this team has passed some barriers in its place.
  void catch_up_with(const Team& copy) { barriers_ = copy.barriers_; }

  // A barrier and a sum in a fixed order. Every thread gets the same bits, so all take the same branches, NaN or not,
  // and none is left waiting for the others. With a column block, a thread gets its own column's sum.
  template <class Terms>
  auto sum(Terms terms) {
    auto value = own(warp_sum(terms));
    using T = decltype(value);
    static_assert(sizeof(T) <= MAX_SUM_BYTES);
    if constexpr (ONE_BLOCK) return sum_in_small_block(value);
    __shared__ T of_warp[THREADS / WARP * COLUMN_BLOCK];
    __shared__ T total[COLUMN_BLOCK];
    if (lane() < COLUMN_BLOCK) of_warp[threadIdx.x / WARP * COLUMN_BLOCK + lane()] = value;
    __syncthreads();
    barriers_ += blocks_ > 1;
    if (threadIdx.x < WARP) {
      value = sum_by_column<1>(of_warp, blockDim.x / WARP);
      if (blocks_ > 1) value = sum_over_blocks(value);
      if (threadIdx.x < COLUMN_BLOCK) total[threadIdx.x] = value;
    }
    __syncthreads();
    return total[own_column()];
  }

  // Call finish(i, fetch(i)) for each i below n. Several fetches are in flight before the first finish, which the
  // compiler cannot arrange by itself. It runs backwards, so it starts on what a pass over the matrix has just
  // left in the cache, and ends where the next one starts.
  template <int DEPTH, class Fetch, class Finish>
  void for_each(Index n, Fetch fetch, Finish finish) const {
    const int stride = threads();
    for (Index first = highest(n); first >= 0; first -= DEPTH * stride) {
      decltype(fetch(Index())) fetched[DEPTH];
#pragma unroll
      for (int k = 0; k < DEPTH; ++k) {
        if (first >= k * stride) fetched[k] = fetch(first - k * stride);
      }
#pragma unroll
      for (int k = 0; k < DEPTH; ++k) {
        if (first < k * stride) break;
        finish(first - k * stride, fetched[k]);
      }
    }
  }

  template <class Visit>
  void for_each(Index n, Visit visit) const {
    for (Index i = highest(n); i >= 0; i -= threads()) visit(i);
  }

 private:
  // This thread's last index below n, such that each warp's indices start on a multiple of 32.
  Index highest(Index n) const {
    const Index i = ((n - 1) | (WARP - 1)) - (thread() ^ (WARP - 1));
    return i < n ? i : i - threads();
  }

  // With few warps, each thread adds their sums up for itself, which saves a barrier and a round of shuffles.
  template <class T>
  T sum_in_small_block(T value) {
    alignas(16) __shared__ T of_warp[2][THREADS / WARP];
    T* sums = of_warp[++barriers_ % 2];
    if (lane() == 0) sums[threadIdx.x / WARP] = value;
    __syncthreads();
    return pairwise_sum<THREADS / WARP>(sums);
  }

  template <int COUNT, class T>
  static T pairwise_sum(const T* terms) {
    if constexpr (COUNT == 1) return *terms;
    else return pairwise_sum<COUNT / 2>(terms) + pairwise_sum<COUNT / 2>(terms + COUNT / 2);
  }

  // The counter only grows, so it needs no reset. The difference is right even when it wraps around.
  void sync_blocks() {
    unsigned* counter = reinterpret_cast<unsigned*>(buffer_);
    arrive(counter);
    while (int(arrivals(counter) - barriers_ * blocks_) < 0) {
    }
  }

  // Barriers alternate between two sets of sums, so a fast block cannot overwrite what a slow one still reads.
  template <class T>
  T sum_over_blocks(T value) {
    T* of_block = reinterpret_cast<T*>(buffer_ + 128 + barriers_ % 2 * blocks_ * COLUMN_BLOCK * MAX_SUM_BYTES);
    if (threadIdx.x < COLUMN_BLOCK) of_block[block_ * COLUMN_BLOCK + threadIdx.x] = value;
    if (COLUMN_BLOCK > 1) __syncwarp();
    if (threadIdx.x == 0) sync_blocks();
    __syncwarp();
    return sum_by_column<sizeof(T) <= 16 ? 5 : 2>(of_block, blocks_);
  }

  // One warp adds up the rows of a (rows, COLUMN_BLOCK) table, with DEPTH loads in flight.
  template <int DEPTH, class T>
  static T sum_by_column(const T* table, int rows) {
    T value{};
    for (int first = lane(); first < rows * COLUMN_BLOCK; first += DEPTH * WARP) {
      T terms[DEPTH];
#pragma unroll
      for (int k = 0; k < DEPTH; ++k) terms[k] = first + k * WARP < rows * COLUMN_BLOCK ? table[first + k * WARP] : T{};
#pragma unroll
      for (int k = 0; k < DEPTH; ++k) value = value + terms[k];
    }
    return warp_sum(value, WARP, COLUMN_BLOCK);
  }

 protected:
  const int blocks_, block_;
  char* const buffer_;
  unsigned barriers_ = 0;
};

// `reduce_rows` fetches a row's vector elements before its entries, so that the two latencies overlap. But if they took
// many registers, the compiler would make room by loading the entries one after another.
template <class Fetched>
constexpr bool FETCH_EARLY = sizeof(Fetched) <= 64;
