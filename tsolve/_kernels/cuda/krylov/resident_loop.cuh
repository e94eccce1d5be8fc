// A Krylov loop's team, with its vectors in shared memory. Like the ranks of a distributed solve, blocks own rows and
// exchange sums and halos, as flagged messages. A thread keeps its rows in every pass, so nothing else needs a barrier.
//
// It cannot deadlock, since all blocks get the same sums and so send the same messages. No message is overwritten
// unread: sums and halos each alternate between two sets of messages, and a block has read a halo before it adds to the
// sum that precedes the next halo but one.
//
// A block has exactly THREADS threads.
#pragma once
#include "flagged_messages.cuh"
#include "storage.cuh"

static_assert(COLUMN_BLOCK == 1 && !SWEEPS && !ONE_BLOCK);

struct Work {
  Value* data;
  Index first;

  Values operator[](Index i) const { return {data[i - first]}; }
  void put(Index i, Values row) const { data[i - first] = row.at[0]; }
};

class LoopTeam : public Team {
 public:
  LoopTeam(const LaunchDescriptor& launch, const Matrix& A, const Value* values, Value* work)
      : Team(launch),
        smem_(A),
        n_(A.n),
        first_(block_ * smem_.rows),
        count_(min(Index(smem_.rows), n_ - first_)),
        halo_count_(A.halo_starts[block_ + 1] - A.halo_starts[block_]),
        rows_(A, values, first_, count_),
        work_(work),
        sums_(kept(buffer_)),
        elements_(kept(reinterpret_cast<FlaggedMessage<Value>*>(buffer_ + 2 * COPIES_OF_SUMS * SUM_BYTES))) {
    for (int k = threadIdx.x; k < halo_count_; k += THREADS) smem_.halo_rows()[k] = A.halo_rows[A.halo_starts[block_] + k];
    for_each(n_, [&](Index i) { wanted_ |= Rows(A.is_in_a_halo[i]) << (i - first_) / THREADS; });
  }

  Work vector(int number) const { return {smem_.vector(number), first_}; }

  // Between launches the vectors are saved in global memory.
  void restore_vectors() const {
    for (int k = 0; k < smem_.vectors; ++k) for_each(n_, [&](Index i) { vector(k).put(i, {work_[k * int64(n_) + i]}); });
  }

  void save_vectors() const {
    for (int k = 0; k < smem_.vectors; ++k) for_each(n_, [&](Index i) { work_[k * int64(n_) + i] = vector(k)[i].at[0]; });
  }

  template <class Visit>
  void for_each(Index n, Visit visit) const {
    for_each<1>(n, [](Index) { return Nothing(); }, [&](Index i, Nothing) { visit(i); });
  }

  template <int DEPTH, class Fetch, class Finish>
  void for_each(Index, Fetch fetch, Finish finish) const {
    in_groups(fetch, [](Each<int, GROUP> rows) { return rows; }, [&](Index i, auto fetched, int) { finish(i, fetched); });
  }

  void wait() const {}

  // Send the halo of x, which is final and will be multiplied next. The exchange then overlaps with a sum.
  void announce(Work x) {
    ++halos_, halo_ = SENT;
    Rows wanted = wanted_;
    for_each<1>(
        n_, [=](Index i) { return x[i].at[0]; },
        [&](Index i, Value x_i) {
          if (wanted & 1) element(i, halos_)->send(x_i, halos_);
          wanted >>= 1;
        });
  }

  template <class Terms>
  auto sum(Terms terms) {
    const auto total = sum_while(own(terms), [&](int first, int stride) {
      if (halo_ == SENT) receive_halo(first, stride);
    });
    if (halo_ == SENT) halo_ = HERE;
    return total;
  }

  // Store y_i and send it at once for the next halo. A multiple of y will be subtracted from the multiplied vector.
  void put_subtrahend(Work y, Index i, Values y_i) const {
    y.put(i, y_i);
    if (wanted_ >> unsigned(i - first_) / THREADS & 1) element(i, halos_ + 1)->send(y_i.at[0], halos_ + 1);
  }

  // As `sum`, once all of y is put. The first part of its halo arrives meanwhile, and waits in registers.
  template <class Terms>
  auto sum_before_subtracting(Terms terms) {
    ++halos_, halo_ = BEHIND, early_ = {};
    return sum_while(terms, [&](int, int) {
      pause(HALO_TRIP);
      if (receiver() < halo_count_) early_ = await<EARLY>(receiver(), halo_count_, RECEIVERS, halos_, halo_messages());
    });
  }

  // x <- x - alpha y, which is the next to be multiplied. A block does the same to its copy of the others' elements.
  Work subtract(Work x, Real alpha, Work y) {
    for_each(n_, [&](Index i) { x.put(i, x[i] - alpha * y[i]); });
    if (halo_ != BEHIND) return x;
    const auto take = [&](int k, Value y_k) { smem_.halo()[k] = smem_.halo()[k] - alpha * y_k; };
#pragma unroll
    for (int k = 0; k < EARLY; ++k) {
      if (receiver() + k * RECEIVERS < halo_count_) take(receiver() + k * RECEIVERS, early_.at[k]);
    }
    collect<2>(EARLY * RECEIVERS + threadIdx.x, halo_count_, THREADS, halos_, halo_messages(), take);
    halo_ = HERE;
    __syncthreads();
    return x;
  }

  // For each row i, call finish(i, fetch(i), (A x)[i]).
  template <class Fetch, class Finish>
  void multiply(Work x, Fetch fetch, Finish finish) {
    if (halo_ == OLD) announce(x);
    if (halo_ == SENT) receive_halo(threadIdx.x, THREADS), __syncthreads();
    halo_ = OLD;
    const int skipped = x.data - smem_.vector(0);
    const auto gather = [&](int place) { return smem_.halo()[place < smem_.halo_length ? place : place + skipped]; };
    in_groups(
        fetch, [&](Each<int, GROUP> rows) { return rows_.times(rows, halos_, gather); },
        [&](Index i, auto fetched, Value product) { finish(i, fetched, Values{product}); });
  }

 private:
  using Rows = unsigned long long;  // A bit for each of this thread's.

  // The reduction buffer has the two sets of sums, and then two messages for each row.
  static constexpr int SUM_BYTES = MAX_RESIDENT_BLOCKS * 2 * MAX_SUM_BYTES;

  FlaggedMessage<double>* sums(int copy, int part) const {
    char* all = sums_ + (barriers_ % 2 * COPIES_OF_SUMS + copy) * SUM_BYTES;
    return reinterpret_cast<FlaggedMessage<double>*>(all) + part * MAX_RESIDENT_BLOCKS;
  }

  FlaggedMessage<Value>* element(Index row, unsigned round) const { return elements_ + (round % 2 ? n_ : 0) + row; }

  struct HaloMessages {
    const FlaggedMessage<Value>* first;
    const int* rows;
    const FlaggedMessage<Value>* operator()(int k) const { return first + rows[k]; }
  };

  HaloMessages halo_messages() const { return {element(0, halos_), smem_.halo_rows()}; }

  // The threads that no sum needs, numbered from 0. The others get a number beyond any halo.
  static constexpr int RECEIVERS = THREADS - 5 * WARP, EARLY = sizeof(Value) <= 8 ? 4 : 2;
  static int receiver() { return threadIdx.x >= THREADS - RECEIVERS ? THREADS - 1 - threadIdx.x : 1 << 20; }

  // For each double in T, one warp sends the block's sum and adds up all. The other threads call
  // meanwhile(their number, their count).
  template <class T, class Meanwhile>
  T sum_while(T value, Meanwhile meanwhile) {
    constexpr int PARTS = sizeof(T) / 8, WARPS = THREADS / WARP;
    static_assert(sizeof(T) <= MAX_SUM_BYTES && PARTS * WARP + RECEIVERS <= THREADS);
    __shared__ double of_warp[PARTS][WARPS];
    alignas(16) __shared__ Doubles<PARTS> total;
    Doubles<PARTS> terms;
    memcpy(&terms, &value, sizeof(T));
    const int warp = threadIdx.x / WARP;
    const double mine = sums_in_fours(terms);
    if (lane() % 4 == 0 && lane() / 4 < PARTS) of_warp[lane() / 4][warp] = mine;
    __syncthreads();
    ++barriers_;
    if (warp < PARTS) {
      const double of_block = sums_in_fours<1>({lane() < WARPS ? of_warp[warp][lane()] : 0});
      if (lane() < COPIES_OF_SUMS) sums(lane(), warp)[block_].send(of_block, barriers_);
      pause(SUM_TRIP);
      double of_blocks = 0;
      collect<5>(
          lane(), blocks_, WARP, barriers_, [&](int k) { return sums(block_ % COPIES_OF_SUMS, warp) + k; },
          [&](int, double term) { of_blocks += term; });
      __syncwarp();
      of_blocks = sums_in_fours<1>({of_blocks});
      if (lane() == 0) total.at[warp] = of_blocks;
    } else {
      meanwhile(threadIdx.x - PARTS * WARP, THREADS - PARTS * WARP);
    }
    __syncthreads();
    terms = total;
    memcpy(&value, &terms, sizeof(T));
    return value;
  }

  // Call finish(i, fetch(i), its part of together(rows)). A group that would overrun repeats its first row.
  template <class Fetch, class Together, class Finish>
  void in_groups(Fetch fetch, Together together, Finish finish) const {
#pragma unroll 1
    for (int lead = threadIdx.x; lead < count_; lead += GROUP * THREADS) {
      Each<int, GROUP> rows;
      decltype(fetch(Index())) fetched[GROUP];
#pragma unroll
      for (int j = 0; j < GROUP; ++j) {
        rows.at[j] = lead + j * THREADS < count_ ? lead + j * THREADS : lead;
        fetched[j] = fetch(first_ + rows.at[j]);
      }
      const auto results = together(rows);
#pragma unroll
      for (int j = 0; j < GROUP; ++j) {
        if (j == 0 || lead + j * THREADS < count_) finish(first_ + lead + j * THREADS, fetched[j], results.at[j]);
      }
      if (HELD) break;
    }
  }

  void receive_halo(int first, int stride) const {
    pause(HALO_TRIP);
    collect<sizeof(Value) <= 8 ? 3 : 2>(first, halo_count_, stride, halos_, halo_messages(),
                                        [&](int k, Value x_k) { smem_.halo()[k] = x_k; });
  }

  const SharedArrays smem_;
  const Index n_, first_;
  const int count_, halo_count_;
  const OwnRows rows_;
  Value* const work_;
  char* const sums_;
  FlaggedMessage<Value>* const elements_;
  Rows wanted_ = 0;  // Those that another block multiplies.
  unsigned halos_ = 0;
  enum { OLD, SENT, BEHIND, HERE } halo_ = OLD;  // BEHIND is by one subtraction.
  Each<Value, EARLY> early_{};
};
