"""The analyses that a pattern keeps: a plain one, and the latest with each kind of matching."""

from enum import Enum
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..._sparse.indices.positions import distinct_entries
from ..._sparse.indices.structure import Structure
from ..._torch.shortcuts import is_deterministic
from .worker import interruptibly

if TYPE_CHECKING:
    from ..._kernels.multifrontal.analysis import Analysis, Pivots

# A smaller pattern is analysed in a moment, so Ctrl-C need not be heard meanwhile.
_QUICK_TO_ANALYSE = 20_000


class Matching(Enum):
    NONE = 0
    PAIRS = 1
    """It keeps matched unknowns together, and so a symmetric pattern symmetric."""
    COLUMNS = 2
    """It moves the matched entries onto the diagonal."""


def first_matching(structure: Structure, *, is_general: bool, has_zero_diagonal: bool) -> Matching:
    """One that an earlier matrix on the pattern needed, or else the least that this one may do with."""
    allowed = (Matching.COLUMNS, Matching.PAIRS) if is_general else (Matching.PAIRS,)
    for matching in () if is_deterministic() else allowed:
        if (Matching, matching) in structure.by_rows.kept:
            return matching
    if not has_zero_diagonal:
        return Matching.NONE
    return Matching.COLUMNS if is_general and not structure.is_symmetric else Matching.PAIRS


def analysis_for(
    structure: Structure, values: Tensor | None, matching: Matching, *, renew: bool = False, is_shallow: bool = False
) -> "Analysis":
    """A matching depends on the values, so it is kept until a caller finds it wanting and asks to `renew` it. If the
    new one is the same, so is the result. `is_shallow` asks for a GPU's tree, which has few levels, on the CPU too."""
    kept, key = (
        structure.by_rows.kept,
        "shallow analysis" if is_shallow and structure.rows.is_cpu else (Matching, matching),
    )
    known = kept.get(key)
    if known is not None and (matching is Matching.NONE or not (renew or is_deterministic())):
        return known
    from ..._kernels.multifrontal.analysis import GPU, HOST, analyse

    starts, cols = (indices.cpu().numpy() for indices in structure.by_rows.sorting.csr)
    moduli = None if matching is Matching.NONE or values is None else _moduli(structure, values)
    machine, threads = HOST if structure.rows.is_cpu and not is_shallow else GPU, torch.get_num_threads()

    def work(_: object) -> "Analysis":
        pivots = _pivots(starts, cols, moduli, matching)
        if known is not None and pivots.equals(known.pivots):
            return known
        return analyse(starts, cols, pivots, machine, threads)

    kept[key] = analysis = work(None) if len(cols) < _QUICK_TO_ANALYSE else interruptibly(work)
    return analysis


def latest_analysis(structure: Structure, matching: Matching) -> "Analysis":
    return structure.by_rows.kept[Matching, matching]


def _moduli(structure: Structure, values: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Of the entries and of the diagonal. One matching serves all copies, so these are their sums."""
    moduli = structure.by_rows.gather(values).abs().double().nan_to_num_(0, 0).sum(0)
    rows, cols = distinct_entries(structure)
    diagonal = moduli.new_zeros(structure.shape[0]).index_put_((rows[rows == cols],), moduli[rows == cols])
    return moduli.cpu().numpy(), diagonal.cpu().numpy()


def _pivots(
    starts: np.ndarray, cols: np.ndarray, moduli: tuple[np.ndarray, np.ndarray] | None, matching: Matching
) -> "Pivots":
    from ..._kernels.multifrontal.analysis import Pivots
    from ..._kernels.multifrontal.symbolic.matching import matched_columns, pairs_in

    if moduli is None:
        return Pivots()
    columns = matched_columns(starts, cols, moduli[0])
    return Pivots(columns=columns) if matching is Matching.COLUMNS else Pivots(pairs=pairs_in(columns, moduli[1]))
