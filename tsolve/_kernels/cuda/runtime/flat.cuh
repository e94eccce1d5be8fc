// Flat launches, in which no warp waits for another. Each system of a batch has its own run of blocks.
#pragma once
#include "column_block.cuh"

#define FLAT_KERNEL extern "C" __global__ void __launch_bounds__(FLAT_THREADS, BLOCKS_AT_ONCE)

struct Flat {
  int64 blocks_per_system;

  int64 system() const { return blockIdx.x / unsigned(blocks_per_system); }
  int64 thread() const { return int64(blockIdx.x % unsigned(blocks_per_system)) * blockDim.x + threadIdx.x; }
};
