"""The passes over the vectors that come between a Krylov method's products, where the host calls for those.

`_solvers/krylov/` gives the recurrences and the order of the passes. Each pass computes its coefficients from the
task's state and from the sums that earlier passes have left, and skips a task that has stopped. It writes to those two
tables only once all its threads have read them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..interface import CARRIED, ESTIMATE, FIRST_SQUARES, ITERATIONS, STATUS, Pass, RunPasses
from .layout import as_tasks
from .progress import BREAKDOWN, NOT_POSITIVE_DEFINITE, RUNNING, count_step, stop_if
from .scalars import dot, narrow, narrow_real, quotient, real_dot, wide
from .simd import load, store
from .team import Array, LaunchDescriptor, Team, inline_in_order, jit, join, kernel, share, total, wait

# Slots of the sums. The first is two doubles wide, to hold a complex number.
PRODUCT, SQUARES, R_SQUARES, R_PRODUCT = 0, 2, 3, 4

# Slots of the state, of which BiCGSTAB's are two doubles wide.
RHO, ALPHA, OMEGA = CARRIED, CARRIED + 2, CARRIED + 4
CURVATURE = CARRIED + 1
BETA, LAST_BETA, PHI_BAR, COSINE, SINE, DELTA_BAR, EPSILON, DIAGONAL = range(CARRIED, CARRIED + 8)


@jit
def _leave_sums(team: Team, sums: Array, product: Any, squares: float) -> bool:
    """Add them up over the team. True for the one thread that stored them, which may then change the state."""
    product, squares, _unused = total(team, product, squares, 0.0)
    if team.rank == 0:
        store(sums, PRODUCT, product), store(sums, SQUARES, squares)
    return team.rank == 0


@jit
def _is_first_after_wait(team: Team) -> bool:
    wait(team)
    return team.rank == 0


@inline_in_order
def _reach(state: Array, like: Array, squares: float) -> None:
    """Count a step that has left a residual with this sum of squares."""
    progress = state[ITERATIONS], state[ESTIMATE], state[STATUS], squares / state[FIRST_SQUARES]
    state[ITERATIONS], state[ESTIMATE], state[STATUS] = count_step(state, like, *progress)


@kernel
def inner_products(launch: LaunchDescriptor, states: Array, sums: Array, left: Array, right: Array) -> None:
    """aᴴb and aᴴa."""
    team, tasks = join(launch)
    for task in tasks:
        a, b = left[task], right[task]
        product, squares = wide(narrow(a, 0)), 0.0
        for i in share(team, a.size if states[task, STATUS] == RUNNING else 0):
            product += dot(a[i], b[i])
            squares += real_dot(a[i], a[i])
        _leave_sums(team, sums[task], product, squares)


@kernel
def cg_direction(launch: LaunchDescriptor, states: Array, sums: Array, zs: Array, ps: Array) -> None:
    """p = z + β p, from rᴴz and rᴴr. The first time, p is zero."""
    team, tasks = join(launch)
    for task in tasks:
        state, z, p, rho, squares = states[task], zs[task], ps[task], sums[task, PRODUCT], sums[task, SQUARES]
        if state[STATUS] != RUNNING:
            continue
        is_first = state[CURVATURE] == 0
        beta = narrow_real(p, 0.0 if is_first else rho / state[RHO])
        for i in share(team, p.size):
            p[i] = z[i] + beta * p[i]
        if _is_first_after_wait(team):
            state[RHO] = rho
            if is_first:
                state[FIRST_SQUARES] = squares
            else:
                _reach(state, p, squares)


@kernel
def cg_step(launch: LaunchDescriptor, states: Array, sums: Array, ps: Array, ss: Array, xs: Array, rs: Array) -> None:
    """Move x along p and r along s = A p, from pᴴs. It leaves the inner products of r with itself."""
    team, tasks = join(launch)
    for task in tasks:
        state, p, s, x, r, curvature = states[task], ps[task], ss[task], xs[task], rs[task], sums[task, PRODUCT]
        alpha, squares = narrow_real(x, state[RHO] / curvature), 0.0
        stop = stop_if(state[STATUS], (curvature == 0) | (curvature * state[CURVATURE] < 0), NOT_POSITIVE_DEFINITE)
        stop = stop_if(stop, not math.isfinite(alpha), BREAKDOWN)
        for i in share(team, x.size if stop == RUNNING else 0):
            x[i] += alpha * p[i]
            r[i] -= alpha * s[i]
            squares += real_dot(r[i], r[i])
        if _leave_sums(team, sums[task], squares, squares):
            state[STATUS], state[CURVATURE] = stop, curvature


@kernel
def bicgstab_direction(launch: LaunchDescriptor, states: Array, sums: Array, rs: Array, vs: Array, ps: Array) -> None:
    """p = r + β (p − ω v), from the inner products of r with the shadow and itself. The first time, p is zero."""
    team, tasks = join(launch)
    for task in tasks:
        state, r, v, p, squares = states[task], rs[task], vs[task], ps[task], sums[task, SQUARES]
        if state[STATUS] != RUNNING:
            continue
        zero = wide(narrow(p, 0))
        rho, alpha = load(sums[task], PRODUCT, zero).conjugate(), load(state, ALPHA, zero)
        omega = load(state, OMEGA, narrow(p, 0))
        beta = narrow(p, quotient(rho, load(state, RHO, zero)) * quotient(alpha, wide(omega)))
        for i in share(team, p.size):
            p[i] = r[i] + beta * (p[i] - omega * v[i])
        if _is_first_after_wait(team):
            store(state, RHO, rho)
            if alpha == 0:
                state[FIRST_SQUARES] = squares
            else:
                _reach(state, p, squares)
                state[STATUS] = stop_if(state[STATUS], omega == 0, BREAKDOWN)


@kernel
def bicgstab_first_half(
    launch: LaunchDescriptor, states: Array, sums: Array, ys: Array, vs: Array, xs: Array, rs: Array
) -> None:
    """Move x along y and r along v = A y, from the shadow's inner product with v."""
    team, tasks = join(launch)
    for task in tasks:
        state, y, v, x, r = states[task], ys[task], vs[task], xs[task], rs[task]
        zero = wide(narrow(x, 0))
        alpha = narrow(x, quotient(load(state, RHO, zero), load(sums[task], PRODUCT, zero)))
        stop = stop_if(state[STATUS], not 0 < abs(alpha) < math.inf, BREAKDOWN)
        for i in share(team, x.size if stop == RUNNING else 0):
            x[i] += alpha * y[i]
            r[i] -= alpha * v[i]
        if _is_first_after_wait(team):
            state[STATUS] = stop
            store(state, ALPHA, wide(alpha))


@kernel
def bicgstab_second_half(
    launch: LaunchDescriptor, states: Array, sums: Array, zs: Array, ts: Array, shadows: Array, xs: Array, rs: Array
) -> None:
    """Move x along z and r along t = A z, from tᴴr and tᴴt. It leaves what the next direction needs."""
    team, tasks = join(launch)
    for task in tasks:
        state, z, t, shadow, x, r = states[task], zs[task], ts[task], shadows[task], xs[task], rs[task]
        product, squares = wide(narrow(x, 0)), 0.0
        overlap, t_squares = load(sums[task], PRODUCT, product), sums[task, SQUARES]
        omega = narrow(x, overlap / t_squares if t_squares > 0 else product)
        for i in share(team, x.size if state[STATUS] == RUNNING else 0):
            x[i] += omega * z[i]
            r[i] -= omega * t[i]
            product += dot(r[i], shadow[i])
            squares += real_dot(r[i], r[i])
        if _leave_sums(team, sums[task], product, squares):
            store(state, OMEGA, omega)


@kernel
def minres_start(launch: LaunchDescriptor, states: Array, sums: Array, zs: Array, vs: Array) -> None:
    """v = z / β, from rᴴz and rᴴr."""
    team, tasks = join(launch)
    for task in tasks:
        state, z, v, beta = states[task], zs[task], vs[task], math.sqrt(sums[task, PRODUCT])
        stop, normalise = stop_if(state[STATUS], not beta > 0, BREAKDOWN), narrow_real(v, 1 / beta)
        for i in share(team, v.size if stop == RUNNING else 0):
            v[i] = normalise * z[i]
        if _is_first_after_wait(team):
            state[STATUS], state[FIRST_SQUARES], state[COSINE] = stop, sums[task, SQUARES], -1
            state[BETA] = state[LAST_BETA] = state[PHI_BAR] = beta


@kernel
def minres_recur(launch: LaunchDescriptor, states: Array, sums: Array, vs: Array, images: Array, us: Array) -> None:
    """Overwrite the last u with what A v has beyond it. It leaves the inner product of v with that, which is α."""
    team, tasks = join(launch)
    for task in tasks:
        state, v, image, u = states[task], vs[task], images[task], us[task]
        back, alpha = narrow_real(u, state[BETA] / state[LAST_BETA]), 0.0
        for i in share(team, u.size if state[STATUS] == RUNNING else 0):
            u[i] = image[i] - back * u[i]
            alpha += real_dot(v[i], u[i])
        _leave_sums(team, sums[task], alpha, 0.0)


@kernel
def minres_orthogonalise(
    launch: LaunchDescriptor, states: Array, sums: Array, us: Array, rs: Array, next_us: Array
) -> None:
    """Finish the next u, from α. It leaves the inner products of that with itself, and those of r."""
    team, tasks = join(launch)
    for task in tasks:
        state, u, r, next_u, alpha = states[task], us[task], rs[task], next_us[task], sums[task, PRODUCT]
        along, squares, r_squares, r_product = narrow_real(u, alpha / state[BETA]), 0.0, 0.0, 0.0
        for i in share(team, u.size if state[STATUS] == RUNNING else 0):
            next_u[i] -= along * u[i]
            squares += real_dot(next_u[i], next_u[i])
            r_squares += real_dot(r[i], r[i])
            r_product += real_dot(r[i], next_u[i])
        r_squares, r_product, _unused = total(team, r_squares, r_product, 0.0)
        if _leave_sums(team, sums[task], squares, squares):
            state[DIAGONAL], sums[task, R_SQUARES], sums[task, R_PRODUCT] = alpha, r_squares, r_product


@kernel
def minres_reflect(
    launch: LaunchDescriptor,
    states: Array,
    sums: Array,
    us: Array,
    zs: Array,
    vs: Array,
    ws: Array,
    last_ws: Array,
    xs: Array,
    rs: Array,
) -> None:
    """From the next u and z, and the inner products of u, z and r: the next w in place of the last, x, r and v."""
    team, tasks = join(launch)
    for task in tasks:
        state, u, z, v, w, last_w = states[task], us[task], zs[task], vs[task], ws[task], last_ws[task]
        x, r, own = xs[task], rs[task], sums[task]
        alpha, beta, cosine, sine = state[DIAGONAL], math.sqrt(own[PRODUCT]), state[COSINE], state[SINE]
        delta, gamma_bar = cosine * state[DELTA_BAR] + sine * alpha, sine * state[DELTA_BAR] - cosine * alpha
        gamma = math.hypot(gamma_bar, beta)
        stop = stop_if(state[STATUS], not 0 < gamma < math.inf, BREAKDOWN)
        phi, next_sine = gamma_bar / gamma * state[PHI_BAR], beta / gamma
        of_r, of_u = next_sine**2, phi / gamma

        of_v, of_w = narrow_real(x, 1 / gamma), narrow_real(x, delta / gamma)
        of_last_w, normalise = narrow_real(x, state[EPSILON] / gamma), narrow_real(x, 1 / beta if beta > 0 else 0.0)
        step, shrink, turn = narrow_real(x, phi), narrow_real(x, of_r), narrow_real(x, of_u)
        for i in share(team, x.size if stop == RUNNING else 0):
            last_w[i] = of_v * v[i] - of_w * w[i] - of_last_w * last_w[i]
            x[i] += step * last_w[i]
            r[i] = shrink * r[i] - turn * u[i]
            v[i] = normalise * z[i]
        if _is_first_after_wait(team):
            state[STATUS], state[EPSILON], state[DELTA_BAR] = stop, sine * beta, -cosine * beta
            state[COSINE], state[SINE], state[PHI_BAR] = gamma_bar / gamma, next_sine, next_sine * state[PHI_BAR]
            state[LAST_BETA], state[BETA] = state[BETA], beta
            _reach(state, x, abs(of_r**2 * own[R_SQUARES] - 2 * of_r * of_u * own[R_PRODUCT] + of_u**2 * own[SQUARES]))


_PASSES: dict[Pass, Callable[..., None]] = {
    Pass.INNER_PRODUCTS: inner_products,
    Pass.CG_DIRECTION: cg_direction,
    Pass.CG_STEP: cg_step,
    Pass.BICGSTAB_DIRECTION: bicgstab_direction,
    Pass.BICGSTAB_FIRST_HALF: bicgstab_first_half,
    Pass.BICGSTAB_SECOND_HALF: bicgstab_second_half,
    Pass.MINRES_START: minres_start,
    Pass.MINRES_RECUR: minres_recur,
    Pass.MINRES_ORTHOGONALISE: minres_orthogonalise,
    Pass.MINRES_REFLECT: minres_reflect,
}


def fused_passes(state: Tensor, sums: Tensor, like: Tensor) -> RunPasses:
    tables, (tasks, n) = (as_tasks(state), as_tasks(sums)), as_tasks(like).shape

    def run(calls: Sequence[tuple[Pass, Sequence[Tensor]]]) -> None:
        for code, vectors in calls:
            if code == Pass.COPY:
                vectors[1].copy_(vectors[0].view_as(vectors[1]))
            else:
                _PASSES[code](tasks, len(vectors) * n, *tables, *(each.numpy().reshape(tasks, n) for each in vectors))

    return run
