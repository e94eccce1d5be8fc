"""Phrases that the errors of several solvers share."""

import torch
from torch import Tensor

from .._operators.ranks import ALONE, Ranks

RIGHT_HAND_SIDES = {"forward": "b", "adjoint": "the incoming gradient", "tangent": "the incoming tangent"}

CHECK_THE_CODE = "Check the code that computes it"
REMEDY_FOR_SINGULAR = "Look for a missing boundary condition or constraint"


def symmetric_in_words(dtype: torch.dtype) -> str:
    return "Hermitian (conjugate symmetric)" if dtype.is_complex else "symmetric"


def non_finite_vector(name: str, vector: Tensor, ranks: Ranks = ALONE) -> str | None:
    row = ranks.first_row(~vector.isfinite())
    return None if row is None else f"{name} has a non-finite value (NaN or Inf) in row {row}"
