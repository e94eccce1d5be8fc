// Selected inversion, as host/invert.py describes it. Each front of a level holds X = A⁻¹ on all its rows, as a square
// in column-major order. With X⁰ = X and X¹ = Xᵀ, the columns of each side under a block of pivots are
//
//     Xˢ₂₁ = −Xˢ₂₂ Zₛ D⁻¹ Hₛᵀ,    and then    X₁₁ = (H₁ − X₁₂ Z₀) D⁻¹ H₀ᵀ.
#include "fronts.cuh"
#include "tile.cuh"

struct Inverse {
  Value *squares, *result;
  const int64* places;  // Of each front's square.
  int64 entries, room;
};

struct Place : FrontTask {
  Value *squares, *X;

  Place(const Tree& tree, const Numbers& numbers, const Inverse& inverse, const Phase& phase, int sides)
      : FrontTask(tree, numbers, phase, sides) {
    squares = inverse.squares + copy * inverse.room, X = squares + inverse.places[task.front];
    wait_for_earlier_launch();
  }

  // Of this block's side.
  Value& at(int64 row, int64 column) const { return side ? X[row * front.size + column] : X[column * front.size + row]; }
};

// A tile of the rows and columns that are not pivots.
FRONT_KERNEL gather_from_parent(Tree tree, Numbers numbers, Inverse inverse, Phase phase) {
  const Place place(tree, numbers, inverse, phase, 1);
  const Front& front = place.front;
  const Value* source = place.squares + inverse.places[front.parent];
  const int64 stride = tree.fronts[front.parent].size, i = place.task.row + threadIdx.x % TILE;
  const int* positions = tree.positions + front.row_start;
  if (i >= front.size) return;
#pragma unroll 4
  for (int64 j = place.task.column + threadIdx.x / TILE; j < min(front.size, int64(place.task.column + TILE)); j += THREADS / TILE)
    place.at(i, j) = source[positions[j] * stride + positions[i]];
}

// Those rows of the block's columns, which are the block's own or lie under it.
inline void invert_columns(const Tree& tree, const Numbers& numbers, const Place& place, int64 pivot, int64 rows) {
  const int64 size = place.front.size, row = place.task.row;
  const int n = min(int64(PIVOT_BLOCK), place.front.width - pivot);
  const Value* own = numbers.panel(place.copy, place.side, place.front) + pivot * size + pivot;
  const Value* other = numbers.panel(place.copy, 1 - place.side, place.front) + pivot * size + pivot;
  const Value* inverses = numbers.inverse_pivots + place.copy * tree.n + place.front.first + pivot;
  Tile sums, result;
  sums.add_product(
      rows, n, size - pivot - n, [&](int i, int k) { return place.at(row + i, pivot + n + k); },
      [=](int j, int k) { return own[j * size + n + k]; });
  sums.for_each([&](int i, int j, Value sum) {
    if (i >= rows || j >= n) return;
    place.at(row + i, pivot + j) = (row == pivot ? numbers.mirrored(other[j * size + i]) : Value(0)) - sum;
  });
  __syncthreads();
  result.add_product(
      rows, n, n, [&](int i, int k) { return place.at(row + i, pivot + k); },
      [=](int j, int k) { return own[k * size + j] * inverses[k]; });
  result.for_each([&](int i, int j, Value entry) {
    if (i >= rows || j >= n) return;
    place.at(row + i, pivot + j) = entry;
    if (numbers.sides == 1 && row > pivot) place.at(pivot + j, row + i) = numbers.mirrored(entry);
  });
}

FRONT_KERNEL invert_below(Tree tree, Numbers numbers, Inverse inverse, Phase phase) {
  const Place place(tree, numbers, inverse, phase, numbers.sides);
  invert_columns(tree, numbers, place, phase.pivot, place.front.size - place.task.row);
}

FRONT_KERNEL invert_block(Tree tree, Numbers numbers, Inverse inverse, Phase phase) {
  const Place place(tree, numbers, inverse, phase, 1);
  const int64 first = phase.pivot, end = min(first + PIVOT_BLOCK, place.front.width), i = first + lane();
  invert_columns(tree, numbers, place, first, end - first);
  if (numbers.sides == 2) return;
  __syncthreads();
  // Rounding errors that are not symmetric would grow block by block.
  for (int64 j = first + threadIdx.x / WARP; j <= i && i < end; j += THREADS / WARP) {
    const Value mean = Real(0.5) * (place.at(i, j) + numbers.mirrored(place.at(j, i)));
    place.at(i, j) = mean, place.at(j, i) = numbers.mirrored(mean);
  }
}

// A⁻ᵀ at A's entries in a tile's width of pivot rows and columns.
FRONT_KERNEL pick_entries(Tree tree, Numbers numbers, Inverse inverse, Phase phase) {
  const Place place(tree, numbers, inverse, phase, 2);
  place.for_each_entry(tree, numbers, [&](int64 i, int64 j, int64 entry, double of_row, double of_column) {
    inverse.result[place.copy * inverse.entries + entry] = of_row * (of_column * place.at(j, i));
  });
}
