"""A sparse Jacobian from a few reverse passes (Curtis, Powell and Reid, 1974).

Rows that share no column get one colour. The sum of a colour's rows then shows each of their entries by itself, and one
reverse pass computes that sum.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ..._kernels.multifrontal.compiling import kernel
from ..._operators.functions import VectorMap
from ..._sparse.indices import derived
from ..._sparse.indices.structure import Structure
from ..._sparse.matrix import SparseMatrix
from ..._sparse.pattern import Pattern

CompressedIndices = tuple[np.ndarray, np.ndarray]


class Colouring(NamedTuple):
    of_rows: Tensor
    entries: tuple[Tensor, ...]
    """For each colour, the entries of its rows."""


@kernel
def _colour_greedily(
    by_rows: CompressedIndices, by_cols: CompressedIndices, colours: np.ndarray, barred_for: np.ndarray
) -> None:
    """Each row in turn takes the first colour that no row which shares a column with it has."""
    (row_starts, cols), (col_starts, rows) = by_rows, by_cols
    for row in range(colours.size):
        for col in cols[row_starts[row] : row_starts[row + 1]]:
            for other in rows[col_starts[col] : col_starts[col + 1]]:
                if other >= row:
                    break
                barred_for[colours[other]] = row
        colour = 0
        while barred_for[colour] == row:
            colour += 1
        colours[row] = colour


def _colouring_of(structure: Structure) -> Colouring:
    rows, cols = structure.rows.cpu().numpy(), structure.cols.cpu().numpy()
    by_rows = scipy.sparse.csr_array((np.ones(rows.size, bool), (rows, cols)), structure.shape)
    by_cols = by_rows.tocsc()
    colours, barred_for = np.full((2, structure.shape[0]), -1)
    _colour_greedily((by_rows.indptr, by_rows.indices), (by_cols.indptr, by_cols.indices), colours, barred_for)
    of_entries = colours[rows]
    order = torch.from_numpy(np.argsort(of_entries, kind="stable")).to(structure.rows.device)
    return Colouring(torch.from_numpy(colours).to(order.device), order.split(np.bincount(of_entries).tolist()))


def filled(pattern: Pattern, adjoint_product: VectorMap, like: Tensor) -> SparseMatrix:
    """The matrix J on this pattern, from its products Jᴴv with vectors like `like`."""
    matrix = SparseMatrix(pattern, like.new_zeros(pattern.nnz)).coalesce()
    structure = matrix.pattern._structure
    colouring, values = derived.once(_colouring_of, structure), matrix.values
    for colour, entries in enumerate(colouring.entries):
        sum_of_rows = adjoint_product((colouring.of_rows == colour).to(like.dtype)).conj()
        values[entries] = sum_of_rows[structure.cols[entries]]
    return matrix
