// A level-scheduled triangular solve with one block for each column, for narrow levels that depend only on recent rows.
//
// The latest elements of x stay in a ring buffer in shared memory, so a level costs no trip through the L2 cache. A
// segment is the rows of one level that one warp solves. Warps take segments round robin and load them ahead. A named
// barrier separates each level from the next. With as many barriers as warps, none is needed twice at once.
//
// One multiprocessor has little bandwidth, so `gather` first copies all the numbers into the order of the levels.
#include "flat.cuh"

constexpr int WARPS = SINGLE_BLOCK_THREADS / WARP;

// A row has GROUP lanes, and each of those has HELD entries, in chunks that one instruction loads.
constexpr int CHUNK = 4, CHUNKS = HELD / CHUNK, PACK = sizeof(Value) < 16 ? 16 / sizeof(Value) : 1;
static_assert(WARPS == 16 && HELD % CHUNK == 0);

using Place = unsigned short;

struct alignas(16) Segment {
  int first, count;  // Its rows, in the order of the levels.
  int level;
  unsigned short before, after;  // The threads that meet at each of its two barriers, or 0 if there is none.
};

struct Plan {
  int64 n, segment_count, ring;  // The ring's length is a power of two. A zero follows it, for the padding.
  const Segment* segments;
  const Index *rows, *pivots;
  const Index* sources;  // (HELD, n GROUP), and negative for padding.
  const Place* places;   // (CHUNKS, n GROUP, CHUNK), in the ring.
};

// A system's numbers in the order of the levels: (HELD / PACK, n GROUP, PACK) entries, the pivots, and each column of b.
struct Gathered {
  int64 columns, length;
  Value* all;

  Value* entries(int64 system) const { return all + system * length; }
  Value* pivots(int64 system, int64 n) const { return entries(system) + HELD * GROUP * n; }
  Value* side(int64 system, int64 n, int64 column) const { return pivots(system, n) + (1 + column) * n; }
};

struct Given {
  int64 entries;
  const Value *values, *b;
};

FLAT_KERNEL gather(Flat flat, Plan plan, Gathered gathered, double* status, Given given) {
  const int64 n = plan.n, lanes = n * GROUP, at = flat.thread(), system = flat.system(), position = at / GROUP;
  if (at >= lanes) return;
  if (at == 0 && system == 0) *status = CONVERGED;
  const Value* values = given.values + system * given.entries;
  Each<Value, PACK> packs[HELD / PACK];
#pragma unroll
  for (int k = 0; k < HELD; ++k) {
    const Index source = plan.sources[k * lanes + at];
    packs[k / PACK].at[k % PACK] = source >= 0 ? values[source] : Value(0);
  }
#pragma unroll
  for (int k = 0; k < HELD / PACK; ++k) store_together(gathered.entries(system) + (k * lanes + at) * PACK, packs[k]);

  const Index pivot = plan.pivots[position];
  if (at % GROUP == 0) gathered.pivots(system, n)[position] = pivot >= 0 ? values[pivot] : Value(pivot == UNIT_PIVOT);
  const Value* b = given.b + (system * n + plan.rows[position]) * gathered.columns;
  for (int64 k = at % GROUP; k < gathered.columns; k += GROUP) gathered.side(system, n, k)[position] = b[k];
}

// One lane's numbers for a segment.
struct Load {
  Each<Value, PACK> packs[HELD / PACK];
  Each<Place, CHUNK> places[CHUNKS];
  Value pivot, rest;
  Index row;
};

extern "C" __global__ void __launch_bounds__(SINGLE_BLOCK_THREADS, 1)
    solve(Plan plan, Gathered gathered, Value* x, double* status) {
  alignas(16) extern __shared__ char memory[];
  Value* ring = reinterpret_cast<Value*>(memory);
  if (threadIdx.x == 0) ring[plan.ring] = Value(0);
  __syncthreads();

  const int64 system = blockIdx.x / unsigned(gathered.columns), column = blockIdx.x % unsigned(gathered.columns);
  const int n = plan.n, lanes = n * GROUP, last = plan.segment_count - 1, own = lane() / GROUP;
  const Value *entries = gathered.entries(system), *pivots = gathered.pivots(system, n);
  const Value* b = gathered.side(system, n, column);
  x += system * n * gathered.columns + column;

  // A lane beyond the segment's rows repeats the last.
  const auto load = [&](const Segment& segment) {
    const int position = segment.first + min(own, segment.count - 1), at = position * GROUP + lane() % GROUP;
    Load found;
#pragma unroll
    for (int k = 0; k < HELD / PACK; ++k) found.packs[k] = load_together<PACK>(entries + (k * lanes + at) * PACK);
#pragma unroll
    for (int k = 0; k < CHUNKS; ++k) found.places[k] = load_together<CHUNK>(plan.places + (k * lanes + at) * CHUNK);
    found.pivot = pivots[position], found.rest = b[position], found.row = plan.rows[position];
    return found;
  };

  bool is_sound = true;
  int number = threadIdx.x / WARP;
  Segment now = plan.segments[min(number, last)], next = plan.segments[min(number + WARPS, last)];
  for (; number <= last; number += WARPS) {
    const Load mine = load(now);
    const Segment after_next = plan.segments[min(number + 2 * WARPS, last)];
    if (now.before) asm volatile("bar.sync %0, %1;" ::"r"(now.level % WARPS), "r"(int(now.before)) : "memory");

    Value sums[CHUNK] = {};
#pragma unroll
    for (int k = 0; k < HELD; ++k) {
      sums[k % CHUNK] = sums[k % CHUNK] + mine.packs[k / PACK].at[k % PACK] * ring[mine.places[k / CHUNK].at[k % CHUNK]];
    }
    const Value result = (mine.rest - warp_sum(sums[0] + sums[1] + (sums[2] + sums[3]), GROUP)) / mine.pivot;
    const bool finishes = own < now.count && lane() % GROUP == 0;
    if (finishes) ring[(now.first + own) & int(plan.ring - 1)] = result;

    if (now.after) asm volatile("bar.arrive %0, %1;" ::"r"((now.level + 1) % WARPS), "r"(int(now.after)) : "memory");
    if (finishes) x[mine.row * gathered.columns] = result;
    is_sound &= is_finite(result) && is_finite(mine.pivot);
    now = next, next = after_next;
  }
  if (!is_sound) *status = NON_FINITE;
}
