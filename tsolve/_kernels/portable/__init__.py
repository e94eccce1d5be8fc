"""Every kernel in torch operations: the reference for the compiled ones, and the path for other devices."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ..indexing import Csr, as_systems, expand_starts, product_shape
from ..interface import ASYMMETRY_IN_EPSILONS, Loops, Packed, Product, Reals, Residual, Scaling, Step
from ..profile import Profile
from .blocks import blocks_times, multiply_blocks, relaxation, tile_blocks
from .devices import refuse_captured_solve, require_double_precision
from .residuals import equilibrated_residual_from, residual_from, widen
from .sweeps import arrange_sweeps, factor_incompletely, run_sweeps
from .triangular import schedule, substitute

__all__ = [
    "arrange_sweeps",
    "blocks_times",
    "factor_incompletely",
    "multiply_blocks",
    "relaxation",
    "run_sweeps",
    "schedule",
    "substitute",
    "tile_blocks",
    "widen",
]

LOOPS: Loops | None = None
FUSED_PASSES = RECORD = LSMR = BALANCE = EQUILIBRATE = SCALE_ROWS = PRODUCT_PATTERN = None
FINDS_OVERFLOW = False
IS_ASYNCHRONOUS = True


def _sum_segments(terms: Tensor, starts: Tensor) -> Tensor:
    totals = terms.new_zeros(*terms.shape[:-1], starts.numel() - 1)
    return totals.index_add_(-1, expand_starts(starts, terms.shape[-1]), terms)


def _times_vector(csr: Csr, values: Tensor, x: Tensor) -> Tensor:
    return _sum_segments(values * x[:, csr.cols], csr.starts)


def new_result(like: Tensor, shape: Sequence[int]) -> Tensor:
    return like.new_empty(shape)


def in_use(*tensors: Tensor) -> None:
    for tensor in tensors:
        if tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def keep_for_replay(owner: object) -> None:
    """Only CUDA's own kernels can tell when a graph is gone."""


def read(*tables: Tensor) -> list[Reals]:
    return [table.cpu().numpy() for table in tables]


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    require_double_precision(device)
    return torch.from_numpy(array).to(device)


def invert(matrices: Tensor) -> Tensor:
    # After torch.set_num_threads, MKL's LU of a batch returns wrong pivots from about 150 rows on.
    if matrices.is_cpu and matrices.ndim > 2 and matrices.shape[-1] > 128:
        return torch.stack([invert(matrix) for matrix in matrices])
    inverses, failed = torch.linalg.inv_ex(matrices)
    return inverses.masked_fill_((failed != 0)[..., None, None], torch.nan)


def take(values: Tensor, indices: Tensor) -> Tensor:
    return values.index_select(-1, indices)


def sum_runs(values: Tensor, order: Tensor, runs: Tensor) -> Tensor:
    return _sum_segments(values[:, order], runs)


def _at_least_single(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def storage_name(profile: Profile) -> str:
    return "CSR"


def arrange(profile: Profile) -> Profile:
    return profile


arrange_for_products = arrange


def _multiply(layout: Profile, values: Tensor, x: Tensor) -> Tensor:
    y = x.new_empty(x.shape[0], layout.height, x.shape[2])
    for column in range(x.shape[2]):
        y[:, :, column] = _times_vector(layout.csr, _at_least_single(values), x[:, :, column])
    return y


def product(layout: Profile, dtype: torch.dtype, shape: torch.Size) -> Product:
    folded, result = as_systems(shape), product_shape(shape, layout.height)

    def multiply(values: Tensor, order: Tensor | None, x: Tensor) -> Tensor:
        values = values.view(folded[0], layout.entries)
        return _multiply(layout, values if order is None else values[:, order], x.view(folded)).view(result).detach()

    return multiply


def biased_product(layout: Profile, dtype: torch.dtype, shape: torch.Size) -> None:
    """There is no kernel that adds a bias."""


def both_gradients(layout: Profile, dtype: torch.dtype, shape: torch.Size) -> None:
    """There is no kernel that finds both in one pass."""


def sampled_rows(layout: Profile, u: Tensor, v: Tensor) -> Tensor:
    return sampled_product(expand_starts(layout.csr.starts, layout.entries), layout.csr.cols, u, v)


def sampled_product(rows: Tensor, cols: Tensor, u: Tensor, v: Tensor) -> Tensor:
    shape, (u, v) = (*u.shape[:-2], len(rows)), (t.view(as_systems(t.shape)) for t in (u, v))
    total = _at_least_single(u.new_zeros(len(u), len(rows)))
    for column in range(u.shape[2]):
        total += _at_least_single(u[:, rows, column]) * v[:, cols, column].conj()
    return total.to(u.dtype).view(shape).detach()


def sampled_sparse_product(rows: Tensor, cols: Tensor, u: Csr, u_values: Tensor, v: Csr, v_values: Tensor) -> Tensor:
    total = u_values.new_zeros(len(u_values), len(rows))
    if len(u.cols) == 0 or len(v.cols) == 0:
        return total
    width = 1 + int(max(u.cols.max(), v.cols.max()))
    places, lengths = expand_starts(v.starts, len(v.cols)).long() * width + v.cols, u.starts.diff()
    for k in range(int(lengths.max())):
        live = (lengths[rows] > k).nonzero().squeeze(1)
        at = u.starts[rows[live]] + k
        wanted = cols[live].long() * width + u.cols[at]
        partner = torch.searchsorted(places, wanted).clamp(max=len(places) - 1)
        total[:, live] += torch.where(places[partner] == wanted, u_values[:, at] * v_values[:, partner].conj(), 0)
    return total


def _asymmetry(csr: Csr, values: Tensor) -> Tensor:
    """For each row, the sum over its entries of |aᵢⱼ − conj(aⱼᵢ)|."""
    n, rows, cols = len(csr.starts) - 1, expand_starts(csr.starts, len(csr.cols)).long(), csr.cols.long()
    places, mirrored = rows * n + cols, cols * n + rows
    mirror = torch.searchsorted(places, mirrored).clamp(max=len(places) - 1)
    partner = torch.where(places[mirror] == mirrored, values[:, mirror].conj(), 0)
    return _sum_segments((widen(values) - widen(partner)).abs(), csr.starts)


def pack(layout: Profile, values: Tensor, *, test_symmetry: bool) -> tuple[Packed, Tensor]:
    refuse_captured_solve(values.device)
    csr, n = layout.csr, layout.height // layout.members
    on_diagonal = expand_starts(csr.starts, layout.entries) == csr.cols
    diagonal = _sum_segments(torch.where(on_diagonal, values, 0), csr.starts).view(-1, n)
    norms = _sum_segments(widen(values).abs(), csr.starts).view(-1, n)
    allowed = ASYMMETRY_IN_EPSILONS * torch.finfo(values.dtype).eps * norms
    is_asymmetric = _asymmetry(csr, values).view(-1, n) > allowed if test_symmetry else None
    nonzero, table = row_statistics(diagonal, norms, is_asymmetric)
    moduli, rows = widen(values).abs(), expand_starts(csr.starts, layout.entries).long()
    smallest = smallest_in_rows(moduli, rows, layout.height).view(-1, n)
    spread = extremes(norms, smallest.where(diagonal == 0, widen(diagonal).abs())).prod(0, keepdim=True)
    return Packed(layout, values, nonzero), torch.cat((table, spread))


def smallest_in_rows(moduli: Tensor, rows: Tensor, height: int) -> Tensor:
    """Of (systems, entries) moduli, without the zeros. Infinite for an empty row."""
    none = moduli.new_full((len(moduli), height), torch.inf)
    return none.scatter_reduce_(1, rows.expand_as(moduli), moduli.where(moduli > 0, torch.inf), "amin")


def extremes(norms: Tensor, least: Tensor) -> Tensor:
    """For each system, the largest of the rows' norms and of the inverses of `least`. Their product is the spread."""
    of_rows = torch.stack((norms, 1 / least)).where(norms.isfinite() & (norms > 0), 0)
    return torch.nn.functional.pad(of_rows, (0, 1)).amax(-1)


def row_statistics(diagonal: Tensor, norms: Tensor, asymmetric: Tensor | None) -> tuple[Tensor, Tensor]:
    """`Packed.diagonal` and the statistics that are sums over the rows. `norms` are 1-norms in double precision."""
    finite = norms.isfinite()
    filled = finite & (norms > 0)
    exponents = torch.where(filled, torch.frexp(norms).exponent, 0)
    asymmetric = finite[:, :0] if asymmetric is None else asymmetric
    tallies = (filled, exponents, ~finite, asymmetric, diagonal.real > 0, diagonal.real < 0, diagonal == 0)
    nonzero = torch.where(diagonal != 0, diagonal, torch.where(filled, norms, 1).to(diagonal.dtype))
    return nonzero, torch.stack([tally.sum(1) for tally in tallies]).double()


def apply(matrix: Packed, x: Tensor) -> Tensor:
    systems, columns, n = x.shape
    stacked = x.mT.reshape(len(matrix.values), -1, columns)
    return _multiply(matrix.layout, matrix.values, stacked).view(systems, n, columns).mT.contiguous()


def magnitudes(matrix: Packed, x: Tensor, apply: Callable[[Packed, Tensor], Tensor] = apply) -> Tensor:
    return apply(
        matrix._replace(values=matrix.values.to(torch.promote_types(matrix.values.dtype, x.dtype)).abs()), x.abs()
    )


def residual(matrix: Packed, b: Tensor, x: Tensor | None, correction: Tensor | None) -> Residual:
    return residual_from(partial(_wide_products, matrix), matrix.scale, b, x, correction)


def equilibrated_residual(matrix: Packed, scaling: Scaling, b: Tensor, step: Step) -> Residual:
    return equilibrated_residual_from(partial(_wide_products, matrix), matrix.diagonal, scaling, b, step)


def _wide_products(matrix: Packed, x: Tensor) -> tuple[Tensor, Tensor]:
    matrix, x = matrix._replace(values=widen(matrix.values)), widen(x)
    return apply(matrix, x), magnitudes(matrix, x)
