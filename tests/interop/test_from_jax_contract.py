"""What `tsolve.jax` promises besides its values: reuse, memory, errors, threads and streams."""

import gc
import inspect
import json
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import lax
from jax.experimental.buffer_callback import buffer_callback
from jax_systems import System, assert_same, fails_in_a_program, from_gallery, loss, normal, on_device  # noqa: F401

import tsolve
import tsolve.jax
from tsolve import gallery
from tsolve._solvers.direct.solver import Direct
from tsolve._solvers.protocol import LinearSolver
from tsolve._solvers.request import Request

pytestmark = pytest.mark.usefixtures("on_device")

with_and_without_jit = pytest.mark.parametrize("compiled", [jax.jit, lambda f: f], ids=["jit", "eager"])


@pytest.fixture
def set_ups(monkeypatch):
    """The name of each factorisation or costly preconditioner that is set up."""
    names, new_state = [], LinearSolver.new_state

    def recording(self, A):
        names.extend([self.name] * self.is_shared)
        return new_state(self, A)

    monkeypatch.setattr(LinearSolver, "new_state", recording)
    return names


@pytest.fixture
def living_factors(monkeypatch):
    """The factors that exist. No collection of garbage may be needed to free them."""
    alive, setup = weakref.WeakSet(), Direct.setup

    def recording(*arguments):
        alive.add(factors := setup(*arguments))
        return factors

    monkeypatch.setattr(Direct, "setup", recording)
    gc.disable()
    yield alive
    gc.enable()


@with_and_without_jit
@pytest.mark.parametrize("options", [{"method": "direct"}, {"preconditioner": "amg"}, {"preconditioner": "ilu0"}])
def test_a_gradient_takes_one_set_up(compiled, options, set_ups, device):
    kept, values, b = from_gallery(gallery.convection_diffusion((12, 12), (1.0, 2.0)))
    pattern = tsolve.Pattern(kept.rows.to(device), kept.cols.to(device), kept.shape)  # It has seen no other test.
    step = compiled(jax.value_and_grad(lambda values: tsolve.jax.solve(pattern, values, b, **options).sum()))
    for scale in (1, 2, 3):
        jax.block_until_ready(step(scale * values))
    assert set_ups == 3 * list(options.values())


def in_steps(solve, scales):
    return lambda values, b: loss(lax.scan(lambda x, scale: (solve(scale * values, x), None), b, scales)[0])


@pytest.mark.parametrize(
    ("program", "count"),
    [
        (lambda solve: jax.hessian(lambda values, b: loss(solve(values, solve(2 * values, b)))), 2),
        (lambda solve: jax.jacrev(solve), 1),
        (lambda solve: jax.grad(in_steps(solve, jnp.linspace(0.1, 0.2, 20))), 20),
        (lambda solve: jax.grad(in_steps(solve, jnp.full(40, 0.1))), 1),
        (lambda solve: in_steps(solve, jnp.full(5, 0.1)), 1),
    ],
    ids=["hessian", "jacobian", "a matrix for each step", "one matrix for all steps", "no gradient"],
)
def test_each_matrix_is_factored_once(program, count, factored, living_factors):
    system = System(method="direct")
    jax.block_until_ready(jax.jit(program(system.solve))(system.values, system.b))
    assert factored == [1] * count and len(living_factors) == 1


@with_and_without_jit
def test_mapping_over_b_makes_one_solve_with_more_columns(compiled, monkeypatch):
    system, shapes, solve = System(), [], Request.solve
    monkeypatch.setattr(Request, "solve", lambda *given: shapes.append(given[4].shape) or solve(*given))
    mapped = jax.vmap(jax.vmap(jax.grad(lambda values, b: loss(system.solve(values, b))), (None, 0)), (None, 0))
    compiled(mapped)(system.values, normal(5, 4, 6, 2)).block_until_ready()
    assert shapes == [(1, 6, 40)] * 2


@with_and_without_jit
def test_pullbacks_in_any_order_get_their_own_factors(compiled):
    """There are more than a pattern keeps. Under jit, XLA also has the next values in the same buffer."""
    system = System(method="direct")
    ours, dense = (lambda s, f=f: f(system.values + s, system.b) for f in (system.solve, system.dense_solve))
    forward, pull = compiled(lambda s: jax.vjp(ours, s)[1]), compiled(lambda pullback: pullback(system.b)[0])
    shifts = np.linspace(0, 1, 40)
    pullbacks, order = [forward(shift) for shift in shifts], [*np.random.default_rng(0).permutation(40), 0, 0]
    expected = jax.jit(jax.vmap(jax.grad(lambda s: dense(s) @ system.b)))(shifts[order])
    assert_same(jnp.asarray([float(pull(pullbacks[number])) for number in order]), expected, 1e-12)


def test_equal_values_with_other_options_or_null_vectors_start_afresh():
    pattern, values, b = tsolve.eye(3).pattern, jnp.array([1.0, 2, 0]), jnp.ones(3)
    solve = jax.jit(lambda vector: tsolve.jax.solve(pattern, values, b, nullspace=vector))
    assert_same(solve(jnp.array([0.0, 0, 1])), jnp.array([1, 0.5, 0]))
    with fails_in_a_program("nullspace is not a null space of A"):
        solve(jnp.array([1.0, 0, 0])).block_until_ready()
    assert tsolve.jax.solve_ex(pattern, values, b, nullspace=jnp.array([0.0, 0, 1]))[1].converged
    assert not tsolve.jax.solve_ex(pattern, values, b)[1].converged


@pytest.mark.parametrize(
    ("program", "most"),
    [
        (jax.jit, 1),
        (lambda f: jax.jit(jax.grad(f)), 1),
        (lambda f: jax.jit(lambda values: jax.jvp(f, (values,), (values,))), 1),
        (lambda f: jax.value_and_grad(jax.checkpoint(f)), 1),  # Under jit, XLA would merge its two forward solves.
        (lambda f: jax.jit(lambda values: jax.vjp(f, values)[0]), 32),
    ],
    ids=["solve", "grad", "jvp", "checkpoint", "a backward pass that never comes"],
)
def test_a_loop_keeps_a_bounded_number_of_factors(program, most, living_factors):
    system = System(method="direct")
    step = program(lambda values: loss(system.solve(values, system.b)))
    for shift in range(40):
        jax.block_until_ready(step(system.values + shift / 40))
    assert len(living_factors) == most


@with_and_without_jit
def test_the_factors_go_with_the_pattern(compiled, living_factors):
    def run():
        system = System(method="direct")
        system.values *= 7  # Equal patterns that move to a GPU become one, where other tests' factors could serve.
        compiled(jax.grad(lambda values: loss(system.solve(values, system.b))))(system.values).block_until_ready()
        assert len(living_factors) == 1
        return weakref.ref(system.pattern)

    pattern = run()
    gc.collect()
    assert pattern() is None and not living_factors


def test_a_failure_raises_with_the_cause_and_the_next_solve_works():
    system = System()
    values = jnp.stack([system.values, jnp.where(system.rows == 2, 0, system.values)])
    solve, words = jax.vmap(system.solve, (0, None)), "the solve failed for system 1: A is singular: row 2 is empty"
    with pytest.raises(tsolve.SolveError, match=words):
        solve(values, system.b)
    for program in [jax.jit(solve)] * 2:
        with fails_in_a_program(words):
            program(values, system.b).block_until_ready()
        assert_same(program(values.at[1].set(values[0]), system.b)[1], system.dense_solve(system.values, system.b))


def test_the_forward_solve_comes_first_even_if_the_gradient_does_not_need_x():
    system = System()
    gradient = jax.jit(jax.grad(lambda b: system.solve(0 * system.values, b).sum()))
    with fails_in_a_program("SolveError: the solve failed: A is singular"):
        gradient(system.b).block_until_ready()


def test_a_failure_in_the_backward_pass():
    system, words = System(), "the adjoint solve failed: the incoming gradient has a non-finite value"

    def gradient(solve):
        return jax.grad(lambda b: (jnp.nan * solve(system.values, b)).sum())

    with pytest.raises(tsolve.SolveError, match=words):
        gradient(system.solve)(system.b)
    with fails_in_a_program(words):
        jax.jit(gradient(system.solve))(system.b).block_until_ready()
    with pytest.warns(RuntimeWarning, match=words):
        assert jnp.isnan(jax.jit(gradient(system.solve_ex))(system.b)).all()


@with_and_without_jit
def test_solve_ex_reports_each_system_and_column(compiled):
    system = System()
    values = jnp.stack([system.values, jnp.where(system.rows == 2, 0, system.values)])
    b = normal(6, 3).at[0, 1].set(jnp.nan)
    x, info = compiled(jax.vmap(lambda values: tsolve.jax.solve_ex(system.pattern, values, b)))(values)
    assert info.status.tolist() == [[0, 9, 0], [8, 9, 8]] and (info.converged == (info.status == 0)).all()
    assert (info.residual[0, ::2] <= 1e-8).all() and (info.iterations[0, ::2] > 0).all()
    assert_same(x[0, :, ::2], system.dense_solve(system.values, b[:, ::2]))


@with_and_without_jit
def test_a_precision_warning_names_the_users_line(compiled):
    pattern, values, b = from_gallery(gallery.poisson((8, 8)))
    with pytest.warns(tsolve.PrecisionWarning, match="digits") as caught:
        line, solve = inspect.currentframe().f_lineno, lambda b: tsolve.jax.solve(pattern, values, b, rtol=1e-20)
        compiled(solve)(b).block_until_ready()
    assert [(warning.filename, warning.lineno) for warning in caught] == [(__file__, line)]


def test_a_tiny_right_hand_side_is_solved_as_from_torch(device):
    """Its residuals are subnormal, and XLA has the processor flush those."""
    A, b = gallery.poisson((8, 8), dtype=torch.float32, device=device), torch.rand(64, device=device) * 1e-36
    operands = [jnp.asarray(tensor.cpu().numpy()) for tensor in (A.values, b)]
    x, info = jax.jit(lambda *operands: tsolve.jax.solve_ex(A.pattern, *operands))(*operands)
    expected, account = tsolve.solve_ex(A, b)
    assert info.converged and float(info.residual) == pytest.approx(float(account.residual))
    assert np.array_equal(x, expected.cpu())


def test_threads_share_a_pattern():
    system = System(method="direct")
    ours, dense = (
        jax.grad(lambda s, f=f: loss(f(system.values + s, system.b))) for f in (system.solve, system.dense_solve)
    )
    shifts = jnp.tile(jnp.arange(5.0) / 5, 20)
    program, each = jax.jit(ours).lower(shifts[0]).compile(), list(shifts)

    def run(shift):
        with jax.enable_x64(True):
            return float(program(shift))

    with ThreadPoolExecutor(4) as pool:
        assert_same(jnp.asarray(list(pool.map(run, each))), jax.jit(jax.vmap(dense))(shifts), 1e-12)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"pattern": tsolve.eye(3)}, TypeError, "pattern must be a tsolve.Pattern"),
        ({"pattern": tsolve.Pattern([0, 1, 2], [0, 1, 2], (3, 4))}, ValueError, "must be square"),
        ({"values": np.ones(4)}, ValueError, "the pattern has 3 entries"),
        ({"values": torch.ones(3)}, TypeError, "values must be a JAX or NumPy array"),
        ({"values": np.ones(3, int), "b": np.ones(3, int)}, TypeError, "must be float32, float64"),
        ({"b": np.ones(())}, ValueError, "at least one dimension"),
        ({"b": np.ones((4, 2))}, ValueError, "does not fit A"),
        ({"values": np.ones((2, 3)), "b": np.ones((4, 3, 1))}, ValueError, "do not broadcast"),
        ({"x0": np.ones(2)}, ValueError, "x0 of shape"),
        ({"x0": np.ones(3, complex)}, TypeError, "the system is real"),
        ({"method": "lu"}, ValueError, "unknown method"),
        ({"method": "direct", "preconditioner": "amg"}, ValueError, "takes no preconditioner"),
        ({"tol": 1e-3}, TypeError, "no option 'tol': choose from method"),
        ({"history": True}, ValueError, "takes no history=True"),
        ({"backend": "jax"}, ValueError, "leave it out"),
        ({"nullspace": "rigid"}, ValueError, "nullspace must be"),
        ({"nullspace": np.ones(4)}, ValueError, r"nullspace must have shape \(3,\)"),
        ({"nullspace": [np.ones(3)]}, ValueError, "got 1 items"),
        ({"nullspace": [np.ones(3)] * 3}, ValueError, "got 3 items"),
    ],
)
def test_bad_input_is_refused_while_jax_traces(change, error, words):
    arguments = {"pattern": tsolve.eye(3).pattern, "values": np.ones(3), "b": np.ones(3)} | change
    with pytest.raises(error, match=words):
        jax.eval_shape(lambda: tsolve.jax.solve(**arguments))


def test_what_cannot_be_traced_mapped_or_differentiated_says_so():
    pattern, ones = tsolve.eye(3).pattern, jnp.ones(3)
    with pytest.raises(TypeError, match=r"rows is being traced.*make the Pattern outside jit"):
        jax.jit(lambda indices: tsolve.Pattern(indices, indices, (3, 3)))(jnp.arange(3))
    with pytest.raises(TypeError, match="rows must be int32 or int64"):
        tsolve.Pattern(ones, ones, (3, 3))
    with pytest.raises(TypeError, match="rtol must not be a JAX array"):
        jax.jit(lambda rtol: tsolve.jax.solve(pattern, ones, ones, rtol=rtol))(1e-3)
    with pytest.raises(ValueError, match="vmap cannot map over nullspace"):
        jax.vmap(lambda vector: tsolve.jax.solve(pattern, 0 * ones, ones, nullspace=vector))(jnp.eye(3))
    with pytest.raises(ValueError, match="stop_gradient"):
        jax.jacrev(lambda vector: tsolve.jax.solve(pattern, 0 * ones, ones, nullspace=vector))(ones)
    with pytest.raises(ValueError, match=r"X of shape \(2, 3\) does not fit"):
        tsolve.jax.matmul(pattern, ones, jnp.ones((2, 3)))


def printed_by(code):
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout.strip()


@pytest.mark.exhaustive
@pytest.mark.parametrize("device", [torch.device("cpu")])
def test_shard_map_adds_up_the_gradient_of_a_common_matrix():
    """JAX's number of devices is fixed when it starts, so this needs a process of its own."""
    code = """
import jax, numpy, tsolve.jax
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
pattern, mesh = tsolve.eye(3).pattern, jax.make_mesh((2,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
def local(values, b):
    return tsolve.jax.solve_ex(pattern, values, b)[0] + tsolve.jax.matmul(pattern, values, b)
both = jax.shard_map(local, mesh=mesh, in_specs=(jax.P(), jax.P(None, "i")), out_specs=jax.P(None, "i"))
print(jax.jit(jax.grad(lambda *operands: both(*operands).sum()))(numpy.full(3, 2.0), numpy.arange(6.0).reshape(3, 2)))
"""
    assert printed_by(code) == "[0.75 3.75 6.75]"  # The derivative of (1 / v + v) (b₁ + b₂) at v = 2.


def test_the_public_names():
    assert [name for name in dir(tsolve.jax) if name[0] != "_"] == tsolve.jax.__all__ == ["matmul", "solve", "solve_ex"]


@pytest.mark.parametrize("device", [pytest.param(torch.device("cuda"), marks=pytest.mark.cuda)])
class TestOnAGpu:
    def test_the_work_is_on_xlas_stream_and_its_buffers(self):
        system, seen = System(), {}

        def note(context, output, values):
            seen["xla"] = context.stream

        def preconditioner(r):
            seen["tsolve"], seen["device"] = torch.cuda.current_stream().cuda_stream, r.device.type
            return r

        @jax.jit
        def program(values, b):
            buffer_callback(note, b, has_side_effect=True)(values)
            return tsolve.jax.solve(system.pattern, values, b, preconditioner=preconditioner)

        assert_same(program(system.values, system.b), system.dense_solve(system.values, system.b))
        assert seen["tsolve"] == seen["xla"] != 0 and seen["device"] == "cuda"

    @with_and_without_jit
    def test_no_array_crosses_to_the_host(self, compiled, tmp_path):
        pattern, values, b = from_gallery(gallery.poisson((256, 256)))
        step = compiled(jax.grad(lambda values, b: loss(tsolve.jax.solve(pattern, values, b, method="cg"))))
        step(values, b).block_until_ready()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            step(2 * values, b).block_until_ready()
        profile.export_chrome_trace(str(trace := tmp_path / "trace.json"))
        events = [event for event in json.loads(trace.read_text())["traceEvents"] if event.get("cat") == "gpu_memcpy"]
        sizes = [event["args"]["bytes"] for event in events if "DtoD" not in event["name"]]
        assert sizes and max(sizes) < b.nbytes / 10

    @with_and_without_jit
    def test_a_solve_waits_for_its_operands_and_is_waited_for(self, compiled):
        pattern, ones = tsolve.eye(2**22, device="cuda").pattern, jnp.ones(2**22)
        slowly = jax.jit(lambda x: lax.fori_loop(0, 200, lambda _, x: jnp.roll(x, 1) + 1, x))

        def chain(x):
            return slowly(tsolve.jax.matmul(pattern, 4 * ones, tsolve.jax.solve(pattern, 2 * ones, slowly(x))))

        for start in range(3):
            assert_same(compiled(chain)(start * ones), (2 * start + 600) * ones)

    def test_the_process_ends_cleanly_with_a_pattern_alive(self):
        code = (
            "import os; os.environ['XLA_PYTHON_CLIENT_PREALLOCATE'] = 'false'\n"
            "import jax, tsolve.jax\n"
            "pattern, ones = tsolve.eye(9, device='cuda').pattern, jax.numpy.ones(9)\n"
            "print(jax.jit(lambda b: tsolve.jax.solve(pattern, ones, b).sum())(ones))"
        )
        assert printed_by(code) == "9.0"
