// What the products share. Their values are new in every call, so they are read where they are: packing them would
// cost more than the product. Each sum has a fixed order.
#pragma once
#include "balanced_csr.cuh"
#include "flat.cuh"

// As store_together, which the compiler would here break up into a store for each column.
inline void store_result(Stored* at, Values sums) {
  const Each<Stored> row = cast<Stored>(sums);
  const auto store_as = [&](auto words) {
    memcpy(&words, &row, sizeof(words));
    __stwb(reinterpret_cast<decltype(words)*>(at), words);
  };
  if constexpr (sizeof(row) == 16) store_as(uint4());
  else if constexpr (sizeof(row) == 8) store_as(uint2());
  else store_together(at, row);
}

struct Shape {
  int64 height, width, columns;
  const Index* piece_tiles;
  int64 longest_whole_row;
  int64 lane_bits, across_bits;
};

struct Operands {
  const Stored* values;
  const Index* order;  // Where each entry's value is, or null if they are in row-major order.
  const Stored* x;
  Stored* y;
  Value* of_piece;

  void select(int64 system, const BalancedCsr& A, const Shape& shape) {
    values += system * A.entries, of_piece += system * A.pieces * shape.columns;
    x += system * shape.width * shape.columns, y += system * shape.height * shape.columns;
  }

  Index place(Index entry) const { return order ? order[entry] : entry; }
  Value value(Index entry) const { return values[place(entry)]; }
};

// The entries of one group of lanes. There is a group for each piece, first because those are long, and then one for
// each row. That of a row which is split has nothing to do.
//
// The BLOCK rows of a block row have the same columns, so one group takes them all and loads x once for them.
struct Span {
  int64 group;
  Index row = 0, begin = 0;
  int length = 0;
  bool is_piece, is_live;

  Span(const BalancedCsr& A, const Shape& shape, int64 group) : group(group), is_piece(group < A.pieces) {
    Index end = 0;
    is_live = (group - A.pieces) * BLOCK < shape.height;
    if (is_piece) {
      const Tile tile = A.tiles[shape.piece_tiles[group]];
      row = tile.row, begin = tile.begin, end = tile.end;
    } else if (is_live) {
      row = (group - A.pieces) * BLOCK, begin = A.starts[row], end = A.starts[row + 1];
      is_live = end - begin <= shape.longest_whole_row;
    }
    if (is_live) length = end - begin;
  }

  Index column(const BalancedCsr& A, int at) const { return origin_of(row) + A.offsets[begin + at]; }

  void put(const Operands& given, int64 columns, int block_row, int64 column, Values sum) const {
    if (is_piece) *reinterpret_cast<Values*>(given.of_piece + group * columns + column) = sum;
    else store_result(given.y + (row + block_row) * columns + column, sum);
  }
};
