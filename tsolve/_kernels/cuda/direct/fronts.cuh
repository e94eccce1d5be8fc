// The tree of fronts and its numbers, as layout.py and factors.py describe them.
#pragma once
#include "warp.cuh"

#define FRONT_KERNEL extern "C" __global__ void __launch_bounds__(THREADS)

constexpr int TILE = THREADS == SMALL_TILE_THREADS ? SMALL_TILE : LARGE_TILE;

// Most launches are short, and each depends on the one before. From Hopper on, the next one is set up meanwhile, and
// reads whatever was there before the first. Every thread must call this, so that a launch cannot end before an earlier one.
inline void wait_for_earlier_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

struct Front {
  int64 first, width, size, row_start, value_start, child_start, child_end, parent;
};

struct Tree {
  const Front* fronts;
  const int *children, *rows, *positions;
  const int64* entry_starts;
  const int *entries, *orders;
  int64 n;
};

struct Numbers {
  Value *panels, *inverse_pivots;
  const double* scales;
  const int64* copies;  // Those to work on, or null for all.
  int64 side_size, sides, is_hermitian, may_be_definite;

  int64 copy(int64 number) const { return copies ? copies[number] : number; }
  Value* panel(int64 copy, int side, const Front& front) const {
    return panels + (copy * sides + min(side, int(sides) - 1)) * side_size + front.value_start;
  }
  double zero_pivot() const { return may_be_definite ? ZERO_PIVOT_IF_DEFINITE : ZERO_PIVOT; }
  Value mirrored(Value entry) const { return is_hermitian ? conjugate(entry) : entry; }
};

// Where a block of threads works: a front, and the first row and column of a tile in it.
struct Task {
  int front, row, column;
};

// One launch. `pivot` is the first of those that it deals with, in every front.
struct Phase {
  const Task* tasks;
  int64 count, pivot;
};

// This block's task, in one side of one copy of the pattern.
struct FrontTask {
  Task task;
  Front front;
  int64 copy;
  int side;

  FrontTask(const Tree& tree, const Numbers& numbers, const Phase& phase, int sides) {
    task = phase.tasks[blockIdx.x % unsigned(phase.count)], front = tree.fronts[task.front];
    copy = numbers.copy(layer(phase) / sides), side = layer(phase) % sides;
  }

  static unsigned layer(const Phase& phase) { return blockIdx.x / unsigned(phase.count); }

  // Call visit(row, column, entry, the row's scale, the column's) for A's entries in the task's columns of this side.
  template <class Visit>
  void for_each_entry(const Tree& tree, const Numbers& numbers, Visit visit) const {
    constexpr int SHARING = THREADS / TILE;
    const int64 j = task.column + threadIdx.x / SHARING;
    if (j >= front.width) return;
    const double *scales = numbers.scales + 2 * copy * tree.n, of_column = scales[(1 - side) * tree.n + front.first + j];
    const int64* starts = tree.entry_starts + side * tree.n + front.first + j;
    for (int64 at = starts[0] + threadIdx.x % SHARING; at < starts[1]; at += SHARING) {
      const int i = tree.entries[2 * at + 1];
      visit(i, j, tree.entries[2 * at], scales[side * tree.n + tree.rows[front.row_start + i]], of_column);
    }
  }
};
