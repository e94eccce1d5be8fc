"""Refuse a loss that has no derivative, because it depends on which basis of an eigenspace was returned.

The checks are the backward passes of identities. Forward mode never sees the loss, so it can only warn.
"""

from typing import Any

import torch
from torch import Tensor

from .._solvers.call_site import CallSite
from .._sparse.operands import is_single
from .._torch import autograd
from .._torch.internals import bare

_TELLS_APART = (
    "this loss has no derivative: it tells apart the eigenpairs of a repeated eigenvalue, or depends on the phase of "
    "a complex eigenvector. Make it symmetric in those eigenvalues, and a function of the space that the vectors span."
)
_CUT = (
    "this loss has no derivative: it depends on a repeated eigenvalue of which k takes only some pairs. Choose a k "
    "that takes them all."
)
_FORWARD = (
    "some eigenvalues are repeated. Their tangents are right only for a loss that is symmetric in them and depends "
    "only on the space that their vectors span. Forward mode cannot check that, and reverse mode does."
)


def _anywhere(condition: Tensor) -> bool:
    return bool(bare(condition).any())


class Guard:
    """For one result. `clusters` is as in `Unknowns`."""

    def __init__(self, site: CallSite) -> None:
        self.site = site
        # A derivative's cotangent for the vectors is only one term of a sum, and need not be invariant by itself.
        self.checks_vectors = True

    def __call__(self, values: Tensor, vectors: Tensor, clusters: Tensor) -> tuple[Tensor, Tensor]:
        return _Checked.apply(self, values, clusters), _Checked.apply(self, vectors, clusters)

    def check(self, result: Tensor, clusters: Tensor, cotangent: Tensor) -> None:
        is_inside, eps = clusters[:, None] == clusters, torch.finfo(result.dtype).eps
        if result.ndim == 1:
            sizes, tolerance = cotangent.abs(), eps ** (1 / 3)
            asymmetry, allowed = (cotangent[:, None] - cotangent).abs(), tolerance * sizes.max()
        elif self.checks_vectors:
            # Turning the vectors by exp(S) changes the loss by Re⟨Xᴴ X̄, S⟩, which must vanish for every skew S.
            lengths, sizes = (torch.linalg.vector_norm(each, dim=0) for each in (result, cotangent))
            turning, tolerance = result.mH @ cotangent, 2e-5 if is_single(result.dtype) else 1e-6
            asymmetry, allowed = (turning - turning.mH).abs(), tolerance * (lengths * sizes).max()
        else:
            return
        if _anywhere((clusters < 0) & (sizes > tolerance * sizes.max())):
            raise RuntimeError(_CUT)
        if _anywhere(is_inside & (asymmetry > allowed)):
            raise RuntimeError(_TELLS_APART)


class _Checked(autograd.Primitive):
    generate_vmap_rule = True

    @staticmethod
    def forward(guard: Guard, result: Tensor, clusters: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.guard, result, clusters = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(result, clusters)
        ctx.save_for_forward(result, clusters)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[None, Tensor | None, None]:
        if cotangent is None:
            return None, None, None
        result, clusters = (saved.detach() for saved in ctx.saved_tensors)

        def checked(cotangent: Tensor, _: Tensor) -> Tensor:
            ctx.guard.check(result, clusters, cotangent.detach())
            return cotangent.clone()

        if autograd.is_batched_gradient(cotangent):
            autograd.on_each_slice(checked, cotangent, cotangent)
        else:
            ctx.guard.check(result, clusters, cotangent.detach())
        if result.ndim == 2 and torch.is_grad_enabled():
            ctx.guard.checks_vectors = False
        return None, cotangent, None

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor, __: None) -> Tensor:
        with autograd.primals(ctx.saved_tensors) as (result, clusters):
            ctx.guard.checks_vectors = False
            if result.ndim == 1 and (_anywhere(clusters < 0) or _anywhere(clusters.diff() == 0)):
                ctx.guard.site.warn(_FORWARD, RuntimeWarning)
            return tangent.clone()
