"""Share factors and preconditioners among the calls that wait for their backward pass, and bound their memory.

A time loop solves with one matrix many times before any backward pass runs. Each call has its own `Setup` and makes its
own plan, so it takes the steps that it would take alone. Only a costly state comes from an earlier call, and only if it
was made from the same bits. The calls own these states, and everything here refers to them weakly.
"""

import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from .._kernels import plain
from .._kernels.interface import Reals, Scaling
from .._operators.equilibration import equilibration
from .._operators.stored import StoredOperator
from .._torch.shortcuts import current_stream, is_deterministic
from . import memory

SHARING = "sharing"
"""An operator shares only if its `shared_states` have this key, and then with those that have an equal value there."""

_MOST_COMPARED = _MOST_UNWEIGHED = 8

# These options say when to stop and what to show, so no state depends on them.
_IRRELEVANT = {"rtol", "atol", "max_iterations", "history", "progress"}
_PLAIN = {str, bool, int, float, type(None)}


class _Peers:
    """The latest states on a pattern that have the same label. It lives as long as any of them."""

    def __init__(self) -> None:
        self._members: list[weakref.ref[_Shared]] = []  # Replaced whole, so that threads need no lock.

    def usable(self) -> "list[tuple[_Shared, _Contents]]":
        """A state that rests on a wrong assumption is never confirmed."""
        alive = [(shared, shared.contents) for member in self._members if (shared := member()) is not None]
        return [(shared, contents) for shared, contents in alive if contents and shared.reader.is_confirmed]

    def add(self, shared: "_Shared") -> None:
        self._members = [weakref.ref(each) for each, _ in [(shared, None), *self.usable()][:_MOST_COMPARED]]


_Contents = tuple[Any, list[Tensor]]
"""A state, and private copies of the tensors that it was made from."""


class _Shared:
    def __init__(self, solver: Any, A: StoredOperator, contents: _Contents, peers: _Peers) -> None:
        self._solver, self._structure, self._peers = solver, A.given, peers
        self.reader, self.is_of_adjoint = A.reader, A.is_adjoint
        self.contents: _Contents | None = contents
        self.successor: _Shared | None = None
        """An earlier one that turned out to be equal, and has taken its place."""
        self.remade: _Shared | None = None
        """What one call has made after this was dropped. It is kept alive for the other calls to find."""

    def nbytes(self) -> int:
        """Zero until the state has done its costly work."""
        if (contents := self.contents) is None or not (size := self._solver.bytes_of(contents[0], self._structure)):
            return 0
        return size + sum(tensor.nbytes for tensor in contents[1])

    def drop(self) -> None:
        """A solve that is running keeps the state until it ends."""
        _waiting.pop(id(self), None)
        self.contents = None


_waiting: "weakref.WeakValueDictionary[int, _Shared]" = weakref.WeakValueDictionary()
"""All that have their state, by identity and oldest first."""

_unweighed: list[weakref.ref[_Shared]] = []
_bytes_since_check = 0


def shared_state(solver: Any, A: StoredOperator) -> Any:
    """As `LinearSolver.state_for`. A state that was dropped is made again, from the same one of A and Aᴴ."""
    states, key = A.shared_states, solver.state_key
    if key not in states:
        states[key], state = _found_or_new(solver, A)
        return state
    shared = states[key].successor or states[key]
    if (contents := shared.contents) is not None:
        return contents[0]
    is_mirrored = solver.has_orientation and shared.is_of_adjoint != A.is_adjoint
    remade, state = _found_or_new(solver, A.adjoint() if is_mirrored else A)
    states[key] = shared.remade = remade
    return state


class _Equilibration:
    """As much of a solver as it takes to share the equilibrated values, which are as large as A's."""

    state_key, has_orientation, is_worth_a_wait, capture_obstacle = "equilibration", True, False, None
    new_state = staticmethod(equilibration)

    def bytes_of(self, state: tuple[Tensor, Scaling], structure: Any) -> int:
        return sum(tensor.nbytes for tensor in (state[0], *state[1]))


def shared_equilibration(A: StoredOperator) -> tuple[Tensor, Scaling]:
    return shared_state(_Equilibration(), A)


def _found_or_new(solver: Any, A: StoredOperator) -> tuple[_Shared, Any]:
    label, tensors = _inputs(solver, A)
    may_wait = solver.is_worth_a_wait or solver.capture_obstacle is not None or not A.kernels.IS_ASYNCHRONOUS
    kept, key = A.given.by_rows.kept, (_Peers, type(solver))
    index = kept[key] if key in kept else kept.setdefault(key, weakref.WeakValueDictionary())
    # In a plain training loop each state is the only one, and goes without a checksum.
    checksum = int(_bits(tensors[0]).sum(dtype=torch.int32)) if may_wait and index else None
    peers = index.setdefault((label, checksum), _Peers())
    candidates = peers.usable()
    if checksum is not None and (unsummed := index.get((label, None))) is not None:
        candidates += unsummed.usable()
    for shared, (state, originals) in candidates if may_wait else ():
        if all(map(torch.equal, map(_bits, originals), map(_bits, tensors))):
            return shared, state

    _keep_within_budget(A)
    # A state may refer to the values, and the user may change those while another call relies on it.
    copies = [A.kernels.new_result(tensor, tensor.shape).copy_(tensor.detach()) for tensor in tensors]
    state = solver.new_state(A.on_copy(copies[0]))
    peers.add(new := _Shared(solver, A, (state, copies), peers))
    _waiting[id(new)] = new
    _unweighed.append(weakref.ref(new))
    if candidates and not may_wait:
        _compare_later(new, copies, candidates)
    return new, state


def _compare_later(new: _Shared, tensors: list[Tensor], candidates: list[tuple[_Shared, _Contents]]) -> None:
    """To compare first would leave a GPU idle. So the call solves with its own state, and reads the comparison together
    with its status. Then it keeps only the earlier state."""
    differences = [
        (_bits(old) != _bits(own)).any() for _, (_, olds) in candidates for old, own in zip(olds, tensors, strict=True)
    ]
    own, others = weakref.ref(new), [weakref.ref(shared) for shared, _ in candidates]

    def give_way(table: Reals) -> None:
        equals = [other() for other, row in zip(others, table, strict=True) if not row.any()]
        equal = next((other for other in equals if other is not None and other.contents), None)
        if (shared := own()) is not None and equal is not None:
            shared.successor = equal
            shared.drop()

    new.reader.on_next_read(torch.stack(differences).view(len(candidates), -1).double(), give_way)


def _inputs(solver: Any, A: StoredOperator) -> tuple[Hashable, list[Tensor]]:
    """All that decides the bits of a state, apart from the pattern. The values are the first of the tensors."""
    device = A.values.device
    stream = current_stream(device.index) if device.type == "cuda" else None
    modes = stream, torch.get_num_threads(), is_deterministic(), torch.is_inference_mode_enabled()
    operator = A.given_values, solver.has_orientation and (A.is_adjoint, A.scaling)
    label: list[Any] = [type(solver), *modes]
    tensors: list[Tensor] = []
    _describe((*operator, A.shared_states[SHARING], *vars(solver).values()), label, tensors)
    return tuple(label), tensors


def _describe(items: Iterable[Any], label: list[Any], tensors: list[Tensor]) -> None:
    """Options are compared field by field, and a function of the user's by its identity."""
    for item in items:
        if type(item) in _PLAIN:
            label += (item,)
        elif isinstance(item, Tensor):
            label += item.dtype, item.shape, item.device
            tensors.append(item)
        elif isinstance(item, (tuple, list)):
            _describe(item, label, tensors)
        elif not callable(item) and (fields := getattr(item, "__dataclass_fields__", None)) is not None:
            label += (type(item),)
            _describe([getattr(item, name) for name in fields if name not in _IRRELEVANT], label, tensors)
        else:
            label += (item if isinstance(item, Hashable) and not callable(item) else id(item),)


def _bits(tensor: Tensor) -> Tensor:
    """Compared as numbers, 0 would equal −0 and NaN would not equal itself."""
    flat = plain(tensor).as_strided((tensor.numel(),), (1,))
    return flat.view(torch.int32 if tensor.itemsize >= 4 else torch.uint8)


def _all_waiting() -> list[_Shared]:
    return [shared for reference in _waiting.valuerefs() if (shared := reference()) is not None]


def _keep_within_budget(A: StoredOperator) -> None:
    """The oldest go first, since a backward pass needs them last. A check visits all states and asks the system, so it
    is made only after those of other calls have grown."""
    global _unweighed, _bytes_since_check
    alive = [(reference, shared) for reference in _unweighed if (shared := reference()) is not None]
    weighed = [(reference, 0 if shared.reader is A.reader else shared.nbytes()) for reference, shared in alive]
    _unweighed = [reference for reference, size in weighed if not size][-_MOST_UNWEIGHED:]
    _bytes_since_check += sum(size for _, size in weighed)
    if memory.is_negligible(_bytes_since_check):
        return
    _bytes_since_check, waiting = 0, _all_waiting()
    sizes = [shared.nbytes() for shared in waiting]
    excess = memory.beyond_budget(sum(sizes), A.values.device)
    for shared, size in zip(waiting, sizes, strict=True):
        if size and excess > 0:
            shared.drop()
            excess -= size


def drop_waiting_states() -> bool:
    """Whether there were any."""
    for shared in (waiting := _all_waiting()):
        shared.drop()
    return bool(waiting)
