"""cuDSS 0.7 and MKL's PARDISO, called through ctypes with nothing in between, and PETSc's multigrid.

The first two come from the wheels `nvidia-cudss-cu13==0.7.1.6` and `mkl`, and petsc4py from conda-forge. A forward pass
is a numeric set-up and a solve, and a backward pass is another solve. cuDSS has no transposed solve, so all solve with
A again.
"""

import ctypes
import itertools
import time
import weakref
from collections.abc import Callable, Iterable
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from importlib import metadata

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from .field import System
from .harness import Pass
from .timing import seconds

TOLERANCE = 1e-8

_RUNS = itertools.count()


def _library_path(wheel: str, name: str) -> str:
    return str(next(file.locate() for file in metadata.files(wheel) or () if file.name.startswith(name)))


def _fastest(system: System, candidates: Iterable[Callable[[], Pass]]) -> Pass:
    """Of the settings that reach the tolerance, or else the one that comes closest."""

    def rated(prepare: Callable[[], Pass]) -> tuple[float, float, Pass]:
        work = prepare()
        miss = np.nan_to_num(system.worst_residual(work.forward().cpu().numpy()), nan=np.inf)
        return max(miss, TOLERANCE), min(seconds(lambda: work.backward(work.forward())) for _ in range(2)), work

    return min(map(rated, candidates), key=lambda rating: rating[:2])[2]


class _Cudss:
    _ANALYSE, _FACTOR, _SOLVE = 3, 4, 1008
    _MATCHING, _REFINEMENTS, _BATCH_SIZE = 3, 6, 19

    def __init__(self, system: System, *, matching: bool, as_one: bool) -> None:
        """`as_one` passes a batch as a block-diagonal matrix, and not as a uniform batch."""
        self._library, self._system = ctypes.CDLL(_library_path("nvidia-cudss-cu13", "libcudss.so")), system
        self._handle, self._config, self._data, *self._operands = (c_void_p() for _ in range(6))
        self._call("Create", byref(self._handle))
        self._call("ConfigCreate", byref(self._config))
        self._call("DataCreate", self._handle, byref(self._data))
        weakref.finalize(self, self._library.cudssDataDestroy, self._handle, self._data).atexit = False
        self._call("SetThreadingLayer", self._handle, _library_path("nvidia-cudss-cu13", "libcudss_mtlayer").encode())
        self._set(self._MATCHING, matching)
        members, _, columns = system.b.shape
        pattern = sp.block_diag([system.pattern] * members, "csr") if as_one else system.pattern
        if members > 1 and not as_one:
            self._set(self._BATCH_SIZE, members)
        arrays = pattern.indptr.astype(np.int32), pattern.indices.astype(np.int32), system.values
        self._tensors = [torch.from_numpy(array).cuda() for array in (*arrays, system.b.transpose(0, 2, 1).copy())]
        self._x = torch.zeros_like(self._tensors[-1])
        starts, cols, values, b, x = (c_void_p(tensor.data_ptr()) for tensor in (*self._tensors, self._x))
        n, number_type = c_int64(pattern.shape[0]), 5 if np.iscomplexobj(system.values) else 1
        types = 10, number_type, {"general": 0, "symmetric": 1, "definite": 3}[system.kind], 0, 0
        A, X, B = map(byref, self._operands)
        self._call("MatrixCreateCsr", A, n, n, c_int64(pattern.nnz), starts, None, cols, values, *types)
        for dense, address in ((X, x), (B, b)):
            self._call("MatrixCreateDn", dense, n, c_int64(columns), n, address, number_type, 0)
        self._settings = f"analysis {1e3 * seconds(lambda: self._run(self._ANALYSE)):.0f} ms, {matching=}, {as_one=}"

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, f"cudss{name}")(*arguments):
            raise RuntimeError(f"cudss{name} returned {status}")

    def _set(self, parameter: int, value: int) -> None:
        self._call("ConfigSet", self._config, parameter, byref(c_int(value)), c_size_t(4))

    def _run(self, *phases: int) -> Tensor:
        for phase in phases:
            self._call("Execute", self._handle, phase, self._config, self._data, *self._operands)
        return self._x.mT

    def refined(self) -> Pass:
        """With the fewest steps that reach the tolerance."""
        self._run(self._FACTOR)
        for steps in (0, 1, 2, 4):
            self._set(self._REFINEMENTS, steps)
            if self._system.worst_residual(self._run(self._SOLVE).cpu().numpy()) <= TOLERANCE:
                break
        remark = f"{self._settings}, {steps} refinements"
        return Pass(lambda: self._run(self._FACTOR, self._SOLVE), lambda _: self._run(self._SOLVE), lambda: remark)


def cudss(system: System) -> Pass:
    is_batch, is_saddle_point = len(system.values) > 1, not system.pattern.diagonal().all()
    # It has no matching for a uniform batch.
    settings = [(False, False), *[(False, True)] * is_batch, *[(True, is_batch)] * is_saddle_point]
    return _fastest(
        system, [lambda m=m, one=one: _Cudss(system, matching=m, as_one=one).refined() for m, one in settings]
    )


class _Pardiso:
    _ANALYSE, _FACTOR, _SOLVE, _RELEASE = 11, 22, 33, -1

    def __init__(self, system: System, *, matching: bool, refinements: int) -> None:
        """It takes a batch as one block-diagonal matrix, and of a symmetric one the upper triangle and diagonal."""
        library, is_complex = ctypes.CDLL(_library_path("mkl", "libmkl_rt.so")), np.iscomplexobj(system.values)
        library.MKL_Set_Num_Threads(torch.get_num_threads())
        A = sp.block_diag([system.member(number) for number in range(len(system.values))], "csr")
        if system.kind != "general":
            (rows, cols), data, every = (upper := sp.triu(A)).coords, upper.data, np.arange(A.shape[0])
            A = sp.csr_array((np.append(data, 0 * every), (np.append(rows, every), np.append(cols, every))), A.shape)
        kind = {"definite": (2, 4), "symmetric": (-2, 6), "general": (11, 13)}[system.kind][is_complex]
        b = np.asfortranarray(system.b.reshape(A.shape[0], -1))
        state, options, self._x = np.zeros(64, np.int64), np.zeros(64, np.int32), np.zeros_like(b)
        library.pardisoinit(state.ctypes, byref(c_int(kind)), options.ctypes)
        # The given options apply: METIS's order, and indices from zero.
        options[[0, 1, 34]], options[7], options[[10, 12]] = (1, 2, 1), refinements, matching
        arrays, x = (A.data, A.indptr.astype(np.int32), A.indices.astype(np.int32)), self._x

        def call(phase: int) -> None:
            head = (byref(c_int(number)) for number in (1, 1, kind, phase, A.shape[0]))
            tail = None, byref(c_int(b.shape[1])), options.ctypes, byref(c_int(0)), b.ctypes, x.ctypes
            library.pardiso(state.ctypes, *head, *(array.ctypes for array in arrays), *tail, byref(error := c_int()))
            if error.value:
                raise RuntimeError(f"pardiso returned {error.value}")

        self._call, start = call, time.perf_counter()
        call(self._ANALYSE)
        weakref.finalize(self, call, self._RELEASE).atexit = False
        self._settings = f"analysis {1e3 * (time.perf_counter() - start):.0f} ms, {matching=}, {refinements=}"

    def _run(self, *phases: int) -> Tensor:
        for phase in phases:
            self._call(phase)
        return torch.from_numpy(self._x)

    def passes(self) -> Pass:
        return Pass(
            lambda: self._run(self._FACTOR, self._SOLVE), lambda _: self._run(self._SOLVE), lambda: self._settings
        )


def pardiso(system: System) -> Pass:
    """A definite matrix needs neither a matching nor refinement."""
    settings = [(False, 0)] if system.kind == "definite" else itertools.product((False, True), (0, 4))
    return _fastest(
        system, [lambda m=m, k=k: _Pardiso(system, matching=m, refinements=k).passes() for m, k in settings]
    )


def _gamg(system: System, options: dict[str, object]) -> Pass:
    from petsc4py import PETSc

    block, given = 1 if system.points is None else system.points.shape[1], system.member(0)
    indices = (array.astype(PETSc.IntType) for array in (given.indptr, given.indices))
    A = PETSc.Mat().createAIJ(given.shape, block, csr=(*indices, given.data), comm=PETSc.COMM_SELF)
    A.setOption(PETSc.Mat.Option.SPD, True)
    A.setOption(PETSc.Mat.Option.SYMMETRY_ETERNAL, True)
    if system.points is not None:
        points = PETSc.Vec().createWithArray(system.points.ravel(), bsize=block, comm=PETSc.COMM_SELF)
        A.setNearNullSpace(PETSc.NullSpace().createRigidBody(points))
    solver, (x, b) = PETSc.KSP().create(PETSc.COMM_SELF), A.createVecs()
    solver.setOptionsPrefix(prefix := f"run{next(_RUNS)}_")
    usual = {"ksp_type": "cg", "pc_type": "gamg", "ksp_norm_type": "unpreconditioned", "ksp_rtol": TOLERANCE}
    for name, value in (usual | options).items():
        PETSc.Options(prefix)[name] = value
    solver.setOperators(A)
    solver.setFromOptions()
    b.array[:] = system.b.ravel()

    def solve(*_: Tensor) -> Tensor:
        solver.solve(b, x)
        return torch.tensor(x.array)

    def forward() -> Tensor:
        A.stateIncrease()  # As new values would.
        return solve()

    return Pass(forward, solve, lambda: " ".join([f"{solver.getIterationNumber()} steps", *options]))


def gamg(system: System) -> Pass:
    """CG with GAMG's defaults, given the block size and the rigid motions. New values keep the first prolongators. If
    its smoother's estimate of the spectrum is too low to converge, it gets a safer one."""
    converges = system.worst_residual(_gamg(system, {}).forward().numpy()) <= 2 * TOLERANCE
    return _gamg(system, {} if converges else {"mg_levels_ksp_chebyshev_esteig": "0,0.1,0,1.3"})
