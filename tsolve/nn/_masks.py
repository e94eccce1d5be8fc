"""Which weights a layer keeps: chosen by magnitude, checked, and packed into bits."""

import itertools
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

Structure = str | tuple[int, int]

_USUAL_SPARSITY = 0.9


def checked_structure(structure: Any) -> Structure:
    if isinstance(structure, (tuple, list)) and len(structure) == 2:
        if all(isinstance(size, Integral) and not isinstance(size, bool) and int(size) > 0 for size in structure):
            return int(structure[0]), int(structure[1])
    elif isinstance(structure, str) and structure in ("unstructured", "2:4"):
        return structure
    raise ValueError(f"structure must be 'unstructured', '2:4' or (block_rows, block_cols), got {structure!r}")


def checked_sparsity(sparsity: Any, structure: Structure, *, prune: bool) -> float | None:
    """None if nothing is to be pruned."""
    if sparsity is None:
        return (0.5 if structure == "2:4" else _USUAL_SPARSITY) if prune else None
    if isinstance(sparsity, bool) or not isinstance(sparsity, Real):
        raise TypeError(f"sparsity must be a number, got {sparsity!r}")
    if not prune:
        raise ValueError("sparsity cannot take effect with prune=False")
    if not 0 <= float(sparsity) <= 1:
        raise ValueError(f"sparsity must be between 0 and 1, got {sparsity}")
    if structure == "2:4" and sparsity != 0.5:
        raise ValueError(f"structure='2:4' has a sparsity of 0.5, so sparsity={sparsity} cannot take effect")
    return float(sparsity)


def _in_groups(matrix: Tensor, size: int) -> Tensor:
    return pad(matrix, (0, -matrix.shape[1] % size)).unflatten(1, (-1, size))


def two_of_four(scores: Tensor) -> Tensor:
    """The two largest of each four along a row. Ties go to the earlier."""
    a, b, c, d = _in_groups(scores, 4).unbind(2)
    ab, ac, ad, bc, bd, cd = ((left >= right).byte() for left, right in itertools.combinations((a, b, c, d), 2))
    wins = ab + ac + ad, 1 - ab + bc + bd, 2 - ac - bc + cd, 3 - ad - bd - cd
    return (torch.stack(wins, 2) >= 2).flatten(1)[:, : scores.shape[1]]


def _largest(scores: Tensor, sparsity: float) -> Tensor:
    """Exactly that share is dropped. Ties go to the earlier, on every device."""
    dropped = round(sparsity * scores.numel())
    if dropped == 0:
        return torch.ones_like(scores, dtype=torch.bool)
    flat = scores.flatten()
    bar = flat.sort().values[dropped - 1] if flat.is_cuda else flat.kthvalue(dropped).values
    kept, ties = flat > bar, (flat == bar).nonzero().squeeze(1)
    kept[ties[: len(flat) - dropped - int(kept.sum())]] = True
    return kept.view(scores.shape)


def choose(weight: Tensor, sparsity: float | None, structure: Structure) -> Tensor:
    """A boolean mask. Without a sparsity it keeps the nonzeros, or the blocks that have any."""
    if not (is_finite := weight.isfinite()).all():
        raise ValueError(f"the weight has a non-finite value at {tuple((~is_finite).nonzero()[0].tolist())}")
    sizes = weight.to(torch.promote_types(weight.dtype, torch.float32)).abs()
    if isinstance(structure, str):
        if sparsity is None:
            return sizes > 0
        return two_of_four(sizes) if structure == "2:4" else _largest(sizes, sparsity)

    def in_blocks(matrix: Tensor) -> Tensor:
        return _in_groups(_in_groups(matrix, structure[1]).sum(2).mT, structure[0]).sum(2).mT

    # The mean, so that the smaller blocks along the edges compete on equal terms.
    means = in_blocks(sizes.double()) / in_blocks(torch.ones_like(sizes))
    kept = means > 0 if sparsity is None else _largest(means.contiguous(), sparsity)
    return kept.repeat_interleave(structure[0], 0).repeat_interleave(structure[1], 1)[: len(weight), : weight.shape[1]]


def check_two_of_four(mask: Tensor) -> None:
    counts = _in_groups(mask, 4).sum(2, dtype=torch.uint8)
    if (counts > 2).any():
        row, group = (counts > 2).nonzero()[0].tolist()
        columns = f"columns {4 * group} to {min(4 * group + 4, mask.shape[1]) - 1}"
        raise ValueError(f"the weight is not 2:4: row {row} has {int(counts[row, group])} entries in {columns}")


def _bits(device: torch.device) -> Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device=device)


def packed(mask: Tensor) -> Tensor:
    """Column j is bit j % 8 of byte j // 8, counted from the least significant."""
    return (_in_groups(mask, 8) * _bits(mask.device)).sum(2, dtype=torch.uint8)


def unpacked(bits: Tensor, columns: int) -> Tensor:
    return (bits[..., None] & _bits(bits.device) != 0).flatten(1)[:, :columns]
