// Load-balanced CSR, for rows of any lengths. It reads the values where they are, in row-major order.
//
// The rows are cut into tiles of like work, and a warp takes a tile. Its lanes take the entries in turn, whatever rows
// those are in, so every load is coalesced and no lane idles. Running sums over the lanes then bring each row's total
// to the lane that owns the row. A row that is too long for a tile is split into pieces, which are tiles of their own.
//
// A column is stored in two bytes, as its offset from a nearby row, if the band allows.
#pragma once
#include "team.cuh"

// No tile crosses a multiple of 32 rows, so all its rows have the same origin.
inline Index origin_of(Index row) { return sizeof(Offset) == 2 ? row & -WARP : 0; }

struct alignas(16) Tile {
  Index row;
  Index extent;  // The number of rows, or for a piece, minus one minus its number.
  Index begin, end;

  bool is_piece() const { return extent < 0; }
  Index piece() const { return -1 - extent; }
  int rows() const { return is_piece() ? 1 : int(extent); }
};

struct Split {
  Index row, first_piece, pieces;
};

struct BalancedCsr {
  int64 n, entries, longest_row, pieces;
  // A batch with different patterns is block diagonal, with n rows for each member.
  int64 members;
  const Index* starts;
  const Offset* offsets;
  const Tile* tiles;
  const Split* splits;
  const Index *first_tiles, *first_splits;  // Of each member, and then their counts.
  // Set by `select`.
  int64 member;
  char* scratch;

  // Point `member` and `scratch` at this team's system.
  void select(const LaunchDescriptor& launch) {
    const unsigned copy = unsigned(launch.system()) / unsigned(members);
    member = launch.system() - copy * members;
    const int64 column_block = copy * launch.tasks_per_system + launch.task_of_system();
    scratch = launch.scratch + column_block * pieces * COLUMN_BLOCK * MAX_SUM_BYTES;
  }

  int64 first_value(int64 system) const { return unsigned(system) / unsigned(members) * entries; }
  Index first_row() const { return member * n; }

  // Lane i gets the sum of term(load(entry), entry, column) over the entries of the tile's i-th row.
  template <int DEPTH, class Load, class Term>
  auto row_sums(Tile tile, Load load, Term term) const {
    using Sum = decltype(term(load(Index()), Index(), Index()));
    const int count = tile.end - tile.begin;
    const bool has_several_rows = tile.extent > 1;
    int begin = count, end = count;
    if (has_several_rows && lane() < tile.extent) {
      begin = starts[tile.row + lane()] - tile.begin, end = starts[tile.row + lane() + 1] - tile.begin;
    }

    Sum sum{};
    for (int first = 0; first < count; first += DEPTH * WARP) {
      const Index at = tile.begin + first + lane();
      Offset offset[DEPTH];
      decltype(load(at)) value[DEPTH];
      Sum terms[DEPTH];
#pragma unroll
      for (int k = 0; k < DEPTH; ++k) {
        if (at + k * WARP < tile.end) offset[k] = load_once(offsets + at + k * WARP), value[k] = load(at + k * WARP);
      }
#pragma unroll
      for (int k = 0; k < DEPTH; ++k) {
        terms[k] = at + k * WARP < tile.end ? term(value[k], at + k * WARP, origin_of(tile.row) + offset[k]) : Sum{};
      }
#pragma unroll
      for (int k = 0; k < DEPTH; ++k) {
        const int base = first + k * WARP;
        if (!has_several_rows) sum = sum + terms[k];
        else if (base < count) add_to_rows(sum, terms[k], begin - base, end - base);
      }
    }
    return has_several_rows ? sum : warp_sum(sum);
  }

  // As SlicedEll's, for the selected member.
  template <class Term, class Fetch, class Finish>
  void reduce_rows(Team& team, const Value* values, Term term, Fetch fetch, Finish finish) const {
    const auto of_entry = [&](Value a, const Tile&, Index, Index col) { return term(a, col - first_row()); };
    reduce_entries(team, values, of_entry, fetch, finish);
  }

  // The same with term(value, tile, entry, column), which count from the start of the whole batch.
  template <class Term, class Fetch, class Finish>
  void reduce_entries(Team& team, const Value* values, Term term, Fetch fetch, Finish finish) const {
    using Sum = decltype(term(Value(), Tile(), Index(), Index()));
    static_assert(sizeof(Sum) <= COLUMN_BLOCK * MAX_SUM_BYTES);
    Sum* of_piece = reinterpret_cast<Sum*>(scratch);
    for (Index t = first_tiles[member] + team.warp(); t < first_tiles[member + 1]; t += team.warps()) {
      const Tile tile = tiles[t];
      const Index row = tile.row - first_row() + lane();
      decltype(fetch(row)) fetched{};
      if (FETCH_EARLY<decltype(fetched)> && lane() < tile.extent) fetched = fetch(row);
      const Sum sum = row_sums<sizeof(Sum) <= 16 ? 4 : 2>(
          tile, [=](Index at) { return load_once(values + at); },
          [&](Value a, Index at, Index col) { return term(a, tile, at, col); });
      if (lane() < tile.extent) finish(row, FETCH_EARLY<decltype(fetched)> ? fetched : fetch(row), sum);
      if (tile.is_piece() && lane() == 0) of_piece[tile.piece()] = sum;
    }

    if (pieces == 0) return;
    team.wait();
    for (Index s = first_splits[member] + team.warp(); s < first_splits[member + 1]; s += team.warps()) {
      const Split split = splits[s];
      const Sum sum = sum_of_pieces(split, [=](Index piece) { return of_piece[piece]; });
      if (lane() == 0) finish(split.row - first_row(), fetch(split.row - first_row()), sum);
    }
  }

  template <class OfPiece>
  static auto sum_of_pieces(Split split, OfPiece of_piece) {
    decltype(of_piece(Index())) sum{};
#pragma unroll 4
    for (Index k = lane(); k < split.pieces; k += WARP) sum = sum + of_piece(split.first_piece + k);
    return warp_sum(sum);
  }

  Index row_of(Tile tile, Index entry) const {
    int row = 0;
    for (int step = WARP / 2; step; step /= 2) {
      if (row + step < tile.rows() && starts[tile.row + row + step] <= entry) row += step;
    }
    return tile.row + row;
  }

 private:
  // Each lane has one entry's term, and owns the row whose entries are those of the lanes from `begin` to `end`.
  template <class Sum>
  void add_to_rows(Sum& sum, Sum term, int begin, int end) const {
    const unsigned heads = warp_or(unsigned(begin) < WARP ? 1u << begin : 0);
    const Sum part = from_lane(running_sums(term, heads, min(longest_row, int64(WARP))), min(end, WARP) - 1);
    if (max(begin, 0) < min(end, WARP)) sum = sum + part;
  }
};
