// Substitution by one block for each column, for a triangle whose levels are narrow and look back only a little.
//
// The latest elements of x stay in a ring in shared memory, so a level costs no trip through the L2 cache. A leg is
// the rows of one level that one warp takes. The warps take legs in turns and load them well ahead, and a level's warps
// hand over to the next level's at a named barrier. With as many barriers as warps, none is needed twice at once.
//
// One multiprocessor can read only so much, so a first kernel lines all the numbers up in the order of the levels.
#include "flat.cuh"

constexpr int WARPS = RELAY_THREADS / WARP;

// A row has GROUP lanes, and each of those has HELD entries, in chunks that one instruction loads.
constexpr int CHUNK = 4, CHUNKS = HELD / CHUNK, PACK = sizeof(Value) < 16 ? 16 / sizeof(Value) : 1;
static_assert(WARPS == 16 && HELD % CHUNK == 0);

using Place = unsigned short;

struct alignas(16) Leg {
  int first, count;  // Its rows, in the order of the levels.
  int level;
  unsigned short before, after;  // The threads that meet at each of its two barriers, or 0 if there is none.
};

struct Course {
  int64 n, leg_count, ring;  // The ring's length is a power of two. A zero follows it, for the padding.
  const Leg* legs;
  const Index *rows, *pivots;
  const Index* sources;  // (HELD, n GROUP), and negative for padding.
  const Place* places;   // (CHUNKS, n GROUP, CHUNK), in the ring.
};

// A system's numbers in the order of the levels: (HELD / PACK, n GROUP, PACK) entries, the pivots, and each column of b.
struct Lineup {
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

FLAT_KERNEL line_up(Flat flat, Course course, Lineup lineup, Given given) {
  const int64 n = course.n, lanes = n * GROUP, at = flat.thread(), system = flat.system(), position = at / GROUP;
  if (at >= lanes) return;
  const Value* values = given.values + system * given.entries;
  Each<Value, PACK> packs[HELD / PACK];
#pragma unroll
  for (int k = 0; k < HELD; ++k) {
    const Index source = course.sources[k * lanes + at];
    packs[k / PACK].at[k % PACK] = source >= 0 ? values[source] : Value(0);
  }
#pragma unroll
  for (int k = 0; k < HELD / PACK; ++k) store_together(lineup.entries(system) + (k * lanes + at) * PACK, packs[k]);

  const Index pivot = course.pivots[position];
  if (at % GROUP == 0) lineup.pivots(system, n)[position] = pivot >= 0 ? values[pivot] : Value(pivot == UNIT_PIVOT);
  const Value* b = given.b + (system * n + course.rows[position]) * lineup.columns;
  for (int64 k = at % GROUP; k < lineup.columns; k += GROUP) lineup.side(system, n, k)[position] = b[k];
}

// One lane's numbers for a leg.
struct Load {
  Each<Value, PACK> packs[HELD / PACK];
  Each<Place, CHUNK> places[CHUNKS];
  Value pivot, rest;
  Index row;
};

extern "C" __global__ void __launch_bounds__(RELAY_THREADS, 1)
    relay(Course course, Lineup lineup, Value* x, double* failed) {
  alignas(16) extern __shared__ char memory[];
  Value* ring = reinterpret_cast<Value*>(memory);
  if (threadIdx.x == 0) ring[course.ring] = Value(0);
  __syncthreads();

  const int64 system = blockIdx.x / unsigned(lineup.columns), column = blockIdx.x % unsigned(lineup.columns);
  const int n = course.n, lanes = n * GROUP, last = course.leg_count - 1, own = lane() / GROUP;
  const Value *entries = lineup.entries(system), *pivots = lineup.pivots(system, n), *b = lineup.side(system, n, column);
  x += system * n * lineup.columns + column;

  // A lane beyond the leg's rows repeats the last.
  const auto load = [&](const Leg& leg) {
    const int position = leg.first + min(own, leg.count - 1), at = position * GROUP + lane() % GROUP;
    Load found;
#pragma unroll
    for (int k = 0; k < HELD / PACK; ++k) found.packs[k] = load_together<PACK>(entries + (k * lanes + at) * PACK);
#pragma unroll
    for (int k = 0; k < CHUNKS; ++k) found.places[k] = load_together<CHUNK>(course.places + (k * lanes + at) * CHUNK);
    found.pivot = pivots[position], found.rest = b[position], found.row = course.rows[position];
    return found;
  };

  bool is_sound = true;
  int turn = threadIdx.x / WARP;
  Leg leg = course.legs[min(turn, last)], next = course.legs[min(turn + WARPS, last)];
  for (; turn <= last; turn += WARPS) {
    const Load mine = load(leg);
    const Leg after_next = course.legs[min(turn + 2 * WARPS, last)];
    if (leg.before) asm volatile("bar.sync %0, %1;" ::"r"(leg.level % WARPS), "r"(int(leg.before)) : "memory");

    Value sums[CHUNK] = {};
#pragma unroll
    for (int k = 0; k < HELD; ++k) {
      sums[k % CHUNK] = sums[k % CHUNK] + mine.packs[k / PACK].at[k % PACK] * ring[mine.places[k / CHUNK].at[k % CHUNK]];
    }
    const Value result = (mine.rest - warp_sum(sums[0] + sums[1] + (sums[2] + sums[3]), GROUP)) / mine.pivot;
    const bool finishes = own < leg.count && lane() % GROUP == 0;
    if (finishes) ring[(leg.first + own) & int(course.ring - 1)] = result;

    if (leg.after) asm volatile("bar.arrive %0, %1;" ::"r"((leg.level + 1) % WARPS), "r"(int(leg.after)) : "memory");
    if (finishes) x[mine.row * lineup.columns] = result;
    is_sound &= is_finite(result) && is_finite(mine.pivot);
    leg = next, next = after_next;
  }
  if (!is_sound) *failed = 1;
}
