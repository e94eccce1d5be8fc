"""Pruned layers: y = x Wᵀ + b with a sparse W, trainable, and with an ordinary row-major result."""

from ._linear import SparseLinear
from ._sparsify import sparsify

__all__ = ["SparseLinear", "sparsify"]

# A pickled model then names the public place, which stays when private modules move.
SparseLinear.__module__ = __name__
