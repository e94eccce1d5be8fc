"""Which factorisation a batch of matrices gets, and where."""

import torch
from torch import Tensor

from .._backends.library import Library
from .._backends.systems import Systems
from .._kernels.portable import widen
from .._methods import superlu
from .._methods.direct import Factors
from .._pattern.structure import Structure


def factors_of(structure: Structure, values: Tensor, library: Library | None, *, admit_singular: bool) -> Factors:
    canonical = structure.by_rows
    device = torch.device("cpu") if library is None else library.workplace(values.device)
    systems = Systems(canonical, widen(canonical.gather(values)), structure.shape[1], device, split=True)
    factor = superlu.factor if library is None else library.backend.factor
    return Factors(systems, factor, device, admit_singular=admit_singular)
