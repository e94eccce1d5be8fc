// A square of TILE rows and columns in the registers of a block, and products that are added to it.
#pragma once
#include "fronts.cuh"

// Each warp holds 32 rows and 16 columns, as the tensor cores lay out pieces of 8 × 8. A lane has one row and two
// columns of each piece.
struct Tile {
  static constexpr int ROWS = 4, COLUMNS = 2, WARPS_DOWN = TILE / (8 * ROWS);
  static constexpr int DEPTH = TILE < 64 && sizeof(Value) > 8 ? 8 : 16;  // Deeper would take too many registers.
  static_assert(THREADS * 2 * ROWS * COLUMNS == TILE * TILE);
  Value at[COLUMNS][ROWS][2] = {};

  static int first_row() { return threadIdx.x / WARP % WARPS_DOWN * 8 * ROWS; }
  static int first_column() { return threadIdx.x / WARP / WARPS_DOWN * 8 * COLUMNS; }

  template <class Visit>
  void for_each(Visit visit) {
#pragma unroll
    for (int k = 0; k < COLUMNS * ROWS * 2; ++k) {
      const int b = k / (2 * ROWS), a = k / 2 % ROWS, c = k % 2;
      visit(first_row() + 8 * a + lane() / 4, first_column() + 8 * b + 2 * (lane() % 4) + c, at[b][a][c]);
    }
  }

  // Add Σₖ left(i, k) right(j, k) in that many rows and columns. The next terms are on their way from memory while
  // these are multiplied.
  template <class Left, class Right>
  void add_product(int64 rows, int64 columns, int terms, Left left, Right right) {
    constexpr int STEP = THREADS / TILE, LOADS = DEPTH / STEP;
    Terms *lefts = staged_terms(), *rights = lefts + DEPTH;
    const int own = threadIdx.x % TILE, first = threadIdx.x / TILE;
    Value next_left[LOADS], next_right[LOADS];
    const auto fetch = [&](int base) {
#pragma unroll
      for (int load = 0; load < LOADS; ++load) {
        const int k = base + first + load * STEP;
        next_left[load] = k < terms && own < rows ? left(own, k) : Value(0);
        next_right[load] = k < terms && own < columns ? right(own, k) : Value(0);
      }
    };
    fetch(0);
    for (int base = 0; base < terms; base += DEPTH) {
#pragma unroll
      for (int load = 0; load < LOADS; ++load) {
        lefts[first + load * STEP][own] = next_left[load], rights[first + load * STEP][own] = next_right[load];
      }
      __syncthreads();
      fetch(base + DEPTH);
      if (first_row() < rows && first_column() < columns) {
#pragma unroll
        for (int k = 0; k < DEPTH; k += 4) add_four_terms(lefts + k, rights + k);
      }
      __syncthreads();
    }
  }

 private:
  // It is padded, so that the lanes which read four terms use different banks.
  using Terms = Value[TILE + 32 / sizeof(Value)];

  // All the products of a kernel use the same memory.
  static Terms* staged_terms() {
    __shared__ Terms terms[2 * DEPTH];
    return terms;
  }

#if __CUDA_ARCH__ >= 800
  // Two pieces, one above the other. Hopper takes both at once, at twice the rate.
  static void on_tensor_cores(double a0, double a1, double b, double& c0, double& c1, double& c2, double& c3) {
#if __CUDA_ARCH__ >= 900
    asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+d"(c0), "+d"(c1), "+d"(c2), "+d"(c3)
        : "d"(a0), "d"(a1), "d"(b));
#else
    const auto one_piece = [b](double a, double& left, double& right) {
      asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
          : "+d"(left), "+d"(right)
          : "d"(a), "d"(b));
    };
    one_piece(a0, c0, c1), one_piece(a1, c2, c3);
#endif
  }

  static void add_pieces(const double* a, double b, double (*c)[2]) {
    on_tensor_cores(a[0], a[1], b, c[0][0], c[0][1], c[1][0], c[1][1]);
  }

  static void add_pieces(const Complex<double>* a, Complex<double> b, Complex<double> (*c)[2]) {
    on_tensor_cores(a[0].re, a[1].re, b.re, c[0][0].re, c[0][1].re, c[1][0].re, c[1][1].re);
    on_tensor_cores(a[0].re, a[1].re, b.im, c[0][0].im, c[0][1].im, c[1][0].im, c[1][1].im);
    on_tensor_cores(a[0].im, a[1].im, -b.im, c[0][0].re, c[0][1].re, c[1][0].re, c[1][1].re);
    on_tensor_cores(a[0].im, a[1].im, b.re, c[0][0].im, c[0][1].im, c[1][0].im, c[1][1].im);
  }

  static constexpr bool HAS_TENSOR_CORES = sizeof(Real) == 8;
#else
  static constexpr bool HAS_TENSOR_CORES = false;
#endif

  template <class V, int PADDED>
  void add_four_terms(const V (*lefts)[PADDED], const V (*rights)[PADDED]) {
    if constexpr (HAS_TENSOR_CORES) {
      V left[ROWS];
#pragma unroll
      for (int a = 0; a < ROWS; ++a) left[a] = lefts[lane() % 4][first_row() + 8 * a + lane() / 4];
#pragma unroll
      for (int b = 0; b < COLUMNS; ++b) {
        const V right = rights[lane() % 4][first_column() + 8 * b + lane() / 4];
#pragma unroll
        for (int a = 0; a < ROWS; a += 2) add_pieces(left + a, right, at[b] + a);
      }
    } else {
      for (int k = 0; k < 4; ++k)
        for_each([&](int i, int j, V& sum) { sum = multiply_add(lefts[k][i], rights[k][j], sum); });
    }
  }
};
