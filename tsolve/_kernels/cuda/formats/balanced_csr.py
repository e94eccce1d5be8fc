"""The host's side of balanced_csr.cuh: cut the rows into tiles, and the longest into pieces."""

import torch
from torch import Tensor

from ...indexing import cut_ranges, offset_dtype
from ...profile import Profile
from ..runtime.compiler import Program
from ..runtime.launcher import WARP, multiprocessors
from ..runtime.teams import Storage

# Entries in a tile: few enough to give each multiprocessor this many tiles, within these bounds.
_TILES_PER_MULTIPROCESSOR, _SMALLEST_TILE, _LARGEST_TILE = 32, 160, 1024

# A row is split if it is this many times the mean, within these bounds.
_LONG_ROW_FACTOR, _NEVER_SPLIT, _ALWAYS_SPLIT = 4, 256, 8192

# Adding up a split row takes another launch, which in a small matrix costs more than a row of this length does.
_SMALL_MATRIX, _NEVER_SPLIT_IF_SMALL = 2**20, 1024


def longest_whole_row(profile: Profile) -> int:
    least = _NEVER_SPLIT_IF_SMALL if profile.entries < _SMALL_MATRIX else _NEVER_SPLIT
    return max(least, min(_ALWAYS_SPLIT, int(_LONG_ROW_FACTOR * profile.mean_row)))


def _first_rows(profile: Profile, member_rows: Tensor) -> Tensor:
    """Where tiles start, and then the height: every 32 rows and at each member, and in between whenever the entries
    pass a multiple of a tile's share, and before and after a row that is split."""
    starts, device, whole = profile.csr.starts, member_rows.device, longest_whole_row(profile)
    share = profile.entries // (_TILES_PER_MULTIPROCESSOR * multiprocessors(device))
    share = max(_SMALLEST_TILE, min(_LARGEST_TILE, share))
    firsts = torch.cat((torch.arange(0, profile.height, WARP, device=device), member_rows[1:]))
    firsts = firsts.unique() if profile.members > 1 else firsts
    if profile.longest_row * WARP <= share and profile.longest_row <= whole:
        return firsts
    heavy = (starts[firsts].diff() > min(share, whole)).nonzero()
    rows = torch.minimum(firsts[heavy] + torch.arange(WARP + 1, device=device), firsts[heavy + 1])
    places = starts[rows] - starts[rows[:, :1]]
    is_split, shares = places.diff() > whole, places[:, :-1] // share
    cuts = (is_split[:, 1:] | is_split[:, :-1] | (shares.diff() > 0)) & (rows[:, 1:-1] < rows[:, -1:])
    return torch.cat((firsts, rows[:, 1:-1][cuts])).sort().values


def _with_pieces(tiles: Tensor, whole: int) -> tuple[Tensor, Tensor]:
    """The tiles with each long row in pieces, and the table of Splits.

    One warp sums each piece and one sums a row's pieces, so a row of length ℓ has at most √ℓ of them.
    """
    row, extent, begin, end = tiles.unbind(1)
    is_split = (extent == 1) & (end - begin > whole)
    counts = torch.minimum((end - begin + whole - 1) // whole, (end - begin).double().sqrt().long()).where(is_split, 1)
    owner, begin, end = cut_ranges(begin, end, counts)
    is_piece, pieces = is_split[owner], counts[is_split]
    tiles = torch.stack((row[owner], torch.where(is_piece, -is_piece.cumsum(0), extent[owner]), begin, end), 1)
    return tiles, torch.stack((row[is_split], pieces.cumsum(0) - pieces, pieces), 1)


class BalancedCsr(Storage):
    def __init__(self, profile: Profile, offset: torch.dtype | None = None) -> None:
        (starts, cols), whole = profile.csr, longest_whole_row(profile)
        member_rows = torch.arange(profile.members + 1, device=cols.device) * (profile.height // profile.members)
        firsts = _first_rows(profile, member_rows)
        places = starts[firsts].long()
        tiles = torch.stack((firsts[:-1], firsts.diff(), places[:-1], places[1:]), 1)
        tiles, splits = _with_pieces(tiles, whole) if profile.longest_row > whole else (tiles, tiles[:0, :3])
        piece_tiles = (tiles[:, 1] < 0).nonzero().squeeze(1) if len(splits) else firsts[:0]
        of_members = [torch.searchsorted(table[:, 0].contiguous(), member_rows) for table in (tiles, splits)]
        *tables, self.piece_tiles = (t.to(cols.dtype).contiguous() for t in (tiles, splits, *of_members, piece_tiles))

        is_narrow = (offset or offset_dtype(profile.csr)) == torch.int16
        offsets = torch.empty_like(cols, dtype=torch.int16) if is_narrow else cols
        program = Program("packing", torch.float32, cols.dtype, offsets.dtype, balanced=True)
        super().__init__(profile, (starts, offsets, *tables), program, len(tiles), len(cols))
        self.tiles, self.splits, self.pieces = len(tiles), len(splits), len(piece_tiles)
        sizes = self.n, len(cols), profile.longest_row, self.pieces, self.members
        self.struct = *sizes, *(array.data_ptr() for array in self.arrays), 0, 0
        if is_narrow:
            self.launch("packing", "fill_offsets", torch.float32, self.members, 1, starts, cols, offsets)
