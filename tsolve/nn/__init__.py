"""Modules with sparse weights: a trainable matrix, and pruned layers y = x Wᵀ + b with an ordinary row-major result."""

from ._linear import SparseLinear
from ._parameter import SparseParameter
from ._sparsify import sparsify

__all__ = ["SparseLinear", "SparseParameter", "sparsify"]

# A pickled model then names the public place, which stays when private modules move.
SparseLinear.__module__ = SparseParameter.__module__ = __name__
