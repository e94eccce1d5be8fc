"""Make a matrix with a known null space nonsingular, so that it can be factored.

Let the columns of V and W span the right and left null spaces, and take rows J and I on which they are nonsingular.
Then A + σ E_I E_Jᵀ has an inverse. If it takes y to an r in the range of A, a product with Wᴴ shows that y is zero
on J, so A y = r. The same holds for the adjoints. If A is Hermitian then I = J, and a semidefinite A becomes definite.
"""

import numpy as np
import torch
from torch import Tensor

from ..._operators.stored import StoredOperator
from ..._sparse.indices.positions import flattened, unflattened
from ..._sparse.indices.structure import Structure


def pinned(A: StoredOperator) -> StoredOperator:
    """Only its entries are of use. It is not prepared for products."""
    if pinned not in A.shared_states:
        A.shared_states.setdefault(pinned, _pinned_entries(A))
    structure, values = A.shared_states[pinned]
    other = StoredOperator(structure, values, A.reader, adjoint=A.is_adjoint)
    other.shared_states = A.shared_states
    return other


def _pinned_entries(A: StoredOperator) -> tuple[Structure, Tensor]:
    A.reader.confirm("a factorisation handles a null space on the host. Name a Krylov method")
    structure, values, sides = A.given, A.given_values, (A.nullspace.scaled_left, A.nullspace.scaled_right)
    pivots = [np.stack([side.pivots(system) for side in sides]) for system in range(len(A.like))]
    systems = np.repeat(np.arange(len(pivots)), [found.shape[1] for found in pivots])
    systems, rows, cols = torch.from_numpy(np.vstack((systems, np.hstack(pivots)))).to(values.device)
    # The diagonal entry has the size of its row, and the sign that keeps a definite matrix so.
    sigma = A.unscaled.diagonal[systems, rows]
    rows, cols = (systems % structure.members * A.n + indices for indices in ((rows, cols), (cols, rows))[A.is_adjoint])

    # The pattern, and with it the ordering, stays the same if it has these positions already.
    wanted, slots = flattened(rows, cols, structure.shape).unique(return_inverse=True)
    stored = flattened(structure.rows, structure.cols, structure.shape)
    if len(missing := wanted[~torch.isin(wanted, stored)]):
        stored = torch.cat((stored, missing))
        structure = Structure.from_coordinates(*unflattened(stored, structure.shape, structure.members))
    hits = torch.isin(stored, wanted).nonzero().squeeze(1)
    places = torch.zeros_like(wanted).scatter_reduce_(0, torch.searchsorted(wanted, stored[hits]), hits, "amax")
    values = torch.cat((values, values.new_zeros(len(values), len(missing))), 1)
    values[systems // structure.members, places[slots]] += sigma
    return structure, values
