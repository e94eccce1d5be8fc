// A matrix of dense blocks, as _kernels/blocks.py has it. Each block is in row-major order.
#pragma once
#include "flat.cuh"
#include "tiles.cuh"

struct Blocks {
  int64 rows, count, height, width;
  const int *starts, *cols;
  Value* values;

  Value* of(int64 system) const { return values + system * count * height * width; }
};

// Which tile of which block a number stands for, if each block's tiles are counted by rows.
template <int SIZE>
struct Tile {
  int block, top, left;

  Tile(unsigned number, int height, int width) {
    const unsigned across = width / SIZE, each = height / SIZE * across, within = number % each;
    block = number / each, top = within / across * SIZE, left = within % across * SIZE;
  }
};
