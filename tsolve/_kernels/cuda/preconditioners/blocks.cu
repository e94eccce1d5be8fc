// Matrices of dense blocks, from which multigrid makes its levels. Each block is in row-major order.
#include "flat.cuh"
#include "tiles.cuh"

struct Blocks {
  int64 rows, count, height, width;
  const int *starts, *cols;
  const Value* values;

  const Value* of(int64 system) const { return values + system * count * height * width; }
};

// A x, or |A| x, for square blocks. A group of 2^lane_bits lanes shares out the blocks of a row of numbers.
FLAT_KERNEL blocks_times(Flat flat, Blocks a, int64 moduli, int64 lane_bits, int64 length, const Value* __restrict__ x,
                         Value* __restrict__ y) {
  const int lanes = 1 << lane_bits, own_lane = threadIdx.x & (lanes - 1), size = a.height, n = a.rows * size;
  const int64 group = flat.thread() >> lane_bits;
  const int i = min(group, int64(n - 1)), row = i / size, end = a.starts[row + 1];
  const Value *values = a.of(flat.system()) + (i - row * size) * size, *source = x + flat.system() * length;
  Value sum(0);
  for (int at = a.starts[row] + own_lane; at < end; at += lanes) {
    const Value *entries = values + int64(at) * size * size, *factors = source + a.cols[at] * size;
    for (int k = 0; k < size; ++k) sum = multiply_add(moduli ? Value(modulus(entries[k])) : entries[k], factors[k], sum);
  }
  sum = warp_sum(sum, lanes);
  if (own_lane == 0 && group == i) y[flat.system() * n + i] = sum;
}

// Which tile of which block a number stands for, if each block's tiles are counted by rows.
template <int SIZE>
struct Tile {
  int block, top, left;

  Tile(int64 number, int height, int width) {
    const unsigned across = width / SIZE, each = height / SIZE * across;
    block = number / each;
    const unsigned within = number - int64(block) * each;
    top = within / across * SIZE, left = within % across * SIZE;
  }
};

struct Product {
  int64 count;
  const int *rows, *cols;
  Value* values;
};

// A group of lanes makes one tile of A B, in registers. They share out its row of A, and look its column up in the rows
// of B. So the sums are in a fixed order, and no table of the multiplications is needed.
template <int SIZE>
void multiply_tiles(Flat flat, Blocks a, Blocks b, Product c, int lane_bits) {
  const int lanes = 1 << lane_bits, own_lane = threadIdx.x & (lanes - 1);
  const int height = a.height, inner = a.width, width = b.width;
  const int64 group = flat.thread() >> lane_bits, tiles = c.count * (height / SIZE) * (width / SIZE);
  const Tile<SIZE> tile(min(group, tiles - 1), height, width);
  const Value *left = a.of(flat.system()) + tile.top * inner, *right = b.of(flat.system()) + tile.left;
  const int row = c.rows[tile.block], col = c.cols[tile.block], end = a.starts[row + 1];
  Value sums[SIZE][SIZE] = {};
  for (int at = a.starts[row] + own_lane; at < end; at += lanes) {
    const int middle = a.cols[at], last = b.starts[middle + 1];
    const int theirs = first_not_below(b.cols, b.starts[middle], last, col);
    if (theirs == last || b.cols[theirs] != col) continue;
    const Value *of_a = left + int64(at) * height * inner, *of_b = right + int64(theirs) * inner * width;
    for (int k = 0; k < inner; ++k) {
#pragma unroll
      for (int i = 0; i < SIZE; ++i) {
#pragma unroll
        for (int j = 0; j < SIZE; ++j) sums[i][j] = multiply_add(of_a[i * inner + k], of_b[k * width + j], sums[i][j]);
      }
    }
  }
  Value* result = c.values + ((flat.system() * c.count + tile.block) * height + tile.top) * width + tile.left;
#pragma unroll
  for (int i = 0; i < SIZE; ++i) {
#pragma unroll
    for (int j = 0; j < SIZE; ++j) {
      const Value sum = warp_sum(sums[i][j], lanes);
      if (own_lane == 0 && group < tiles) result[i * width + j] = sum;
    }
  }
}

struct Scales {
  const double* values;
  int64 length;
};

struct Tiles {
  Scratch* values;
  int64 numbers;
};

// A thread scales one tile, and puts it where tiles.cuh says.
template <int SIZE>
void scale_tiles(Flat flat, Blocks a, const int* rows, Scales left, Scales right, Tiles result) {
  const int height = a.height, width = a.width, down = height / SIZE, across = width / SIZE;
  if (flat.thread() >= a.count * down * across) return;
  const Tile<SIZE> tile(flat.thread(), height, width);
  const int row = rows[tile.block], begin = a.starts[row], length = a.starts[row + 1] - begin;
  const int place = (begin * down + tile.top / SIZE * length + tile.block - begin) * across + tile.left / SIZE;
  const Value* given = a.of(flat.system()) + (int64(tile.block) * height + tile.top) * width + tile.left;
  const double* of_rows = left.values + flat.system() * left.length + row * height + tile.top;
  const double* of_cols = right.values + flat.system() * right.length + a.cols[tile.block] * width + tile.left;
  Scratch* target = result.values + flat.system() * result.numbers + first_of_tile<SIZE>(place);
#pragma unroll
  for (int i = 0; i < SIZE; ++i) {
#pragma unroll
    for (int j = 0; j < SIZE; ++j) target[(i * SIZE + j) * WARP] = Scratch(of_cols[j] * (of_rows[i] * given[i * width + j]));
  }
}

#define FOR_TILES_OF(SIZE)                                                                                     \
  FLAT_KERNEL multiply_blocks_##SIZE(Flat flat, Blocks a, Blocks b, Product c, int64 lane_bits) {              \
    multiply_tiles<SIZE>(flat, a, b, c, lane_bits);                                                            \
  }                                                                                                            \
  FLAT_KERNEL tile_blocks_##SIZE(Flat flat, Blocks a, const int* rows, Scales left, Scales right, Tiles result) { \
    scale_tiles<SIZE>(flat, a, rows, left, right, result);                                                     \
  }

FOR_TILES_OF(1)
FOR_TILES_OF(2)
FOR_TILES_OF(3)
