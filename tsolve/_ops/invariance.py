"""Refuse a loss that has no derivative, because it depends on which basis of an eigenspace was returned.

The checks are the backward passes of identities. Forward mode never sees the loss, so it warns, and gives NaN where no
loss could have a derivative.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .._solvers.request import CallSite
from .._sparse.errors import PrecisionWarning
from .._sparse.operands import is_single
from .._torch import autograd
from .._torch.autocast import without_autocast
from .._torch.internals import bare

_TELLS_APART = (
    "eigsh cannot differentiate this loss: it tells apart the pairs of a repeated eigenvalue, or depends on the phase "
    "of a complex vector. It may use the space that those vectors span, and a symmetric function of those eigenvalues. "
    "To weigh the vectors by them, or for a second derivative, use their mean."
)
_CUT = (
    "this loss has no derivative: it depends on a repeated eigenvalue of which k takes only some pairs. Choose a k "
    "that takes them all."
)
_FORWARD = (
    "some eigenvalues are repeated, and forward mode cannot check the loss as reverse mode does. A first derivative is "
    "right if the loss is symmetric in them and uses only the space that their vectors span. A second one is right if "
    "it uses only that space and their mean."
)
_FORWARD_CUT = (
    "some eigenvalues are repeated, and k takes only some pairs of one. Those have no derivative, so their tangents "
    "are NaN. Choose a k that takes them all."
)
_NEARLY_REPEATED = (
    "two eigenvalues are nearly equal, so a second derivative through their vectors loses twice the digits that they "
    "share."
)


def _anywhere(condition: Tensor) -> bool:
    return bool(bare(condition).any())


class Guard:
    """For one result. `clusters` is as in `Unknowns`."""

    def __init__(self, site: CallSite) -> None:
        self.site, self._has_near_pair = site, False
        self._is_first_pass = True
        """Whether no derivative through the vectors exists yet that could be differentiated again."""

    def __call__(self, values: Tensor, vectors: Tensor, clusters: Tensor) -> tuple[Tensor, Tensor]:
        # The relative error of a second derivative is about ε over the square of the relative gap.
        is_near = values.detach().diff() <= (2e-3 if is_single(values.dtype) else 4e-5) * values.detach().abs()[1:]
        self._has_near_pair = _anywhere(is_near & (clusters.diff() != 0))
        return _Checked.apply(self, values, clusters), _Checked.apply(self, vectors, clusters)

    def check(self, result: Tensor, clusters: Tensor, cotangent: Tensor) -> None:
        eps = torch.finfo(result.dtype).eps
        if result.ndim == 1:
            sizes, tolerance = cotangent.abs(), eps**0.5
            asymmetry = (cotangent[:, None] - cotangent).abs()
            allowed = eps ** (1 / 3) * sizes + tolerance * sizes.max()
        elif self._is_first_pass:  # A later cotangent is only one term of a sum, and need not be invariant by itself.
            # Turning the vectors by exp(S) changes the loss by Re⟨Xᴴ X̄, S⟩, which must vanish for every skew S.
            lengths, sizes = (torch.linalg.vector_norm(each, dim=0) for each in (result, cotangent))
            with without_autocast(result.device):
                turning = result.mH @ cotangent
            tolerance = 2e-5 if is_single(result.dtype) else 1e-6
            asymmetry, allowed = (turning - turning.mH).abs(), tolerance * (lengths * sizes).max()
        else:
            return
        if _anywhere((clusters < 0) & (sizes > tolerance * sizes.max())):
            raise RuntimeError(_CUT)
        if _anywhere((clusters[:, None] == clusters) & (asymmetry > allowed)):
            raise RuntimeError(_TELLS_APART)

    def note_pass_through_vectors(self, *, is_recorded: bool) -> None:
        if self._has_near_pair and not self._is_first_pass:
            self.site.warn(_NEARLY_REPEATED, PrecisionWarning)
        self._is_first_pass &= not is_recorded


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
        elif result.ndim == 1:
            cotangent = _CheckedCotangent.apply(ctx.guard, cotangent, result, clusters)
        else:
            ctx.guard.check(result, clusters, cotangent.detach())
        if result.ndim == 2:
            ctx.guard.note_pass_through_vectors(is_recorded=torch.is_grad_enabled())
        return None, cotangent, None

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor, __: None) -> Tensor:
        clusters = ctx.saved_tensors[1]
        with autograd.primals(()):  # The clusters have no tangent to strip.
            is_cut = clusters < 0
            if tangent.ndim == 2:
                ctx.guard.note_pass_through_vectors(is_recorded=True)
                return tangent.masked_fill(is_cut, math.nan)
            if _anywhere(is_cut):
                ctx.guard.site.warn(_FORWARD_CUT, RuntimeWarning)
            if _anywhere((clusters.diff() == 0) & ~is_cut[1:]):
                ctx.guard.site.warn(_FORWARD, RuntimeWarning)
            # Reverse over forward mode sees what the loss does with these tangents.
            return _Checked.apply(ctx.guard, tangent.masked_fill(is_cut, math.nan), clusters)


class _CheckedCotangent(autograd.Primitive):
    """Of the eigenvalues. Forward over reverse mode, as in `torch.func.hessian`, does see the loss: the cotangent's own
    tangent must be symmetric too."""

    generate_vmap_rule = True

    @staticmethod
    def forward(guard: Guard, cotangent: Tensor, values: Tensor, clusters: Tensor) -> Tensor:
        guard.check(values, clusters, cotangent)
        return cotangent.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.guard, _, values, clusters = inputs
        ctx.save_for_backward(values, clusters)
        ctx.save_for_forward(values, clusters)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[None, Tensor, None, None]:
        return None, cotangent, None, None

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor, *__: Tensor) -> Tensor:
        with autograd.primals(()):
            return _CheckedCotangent.apply(ctx.guard, tangent, *ctx.saved_tensors)
