// A row of the table that _kernels/sweeps.py lays out.
#pragma once
#include "tiles.cuh"
#include "triangular.cuh"

// An update's code is the size of its tiles.
enum Code : int64 { SUBSTITUTION = 0, DENSE_PRODUCT = -1, GATHER = -2, SCATTER = -3 };

struct Update {
  int64 base, side;
  double factor, side_factor;
  const int *starts, *cols;
  int64 tiles;
};

struct Substitution {
  Schedule plan;
  int64 lane_bits, part_bits, wanted_threads, helpers;
};

struct Indexing {
  const int* indices;
  int64 finds_unit;
};

struct Sweep {
  int64 code, rows, target, source;
  const void* values;
  int64 numbers;
  union {
    Update update;
    Substitution substitution;
    Indexing indexing;
  };

  template <class T>
  const T* values_of(int64 system) const {
    return static_cast<const T*>(values) + system * numbers;
  }
};
