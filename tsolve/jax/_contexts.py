"""Keep a solve's context, and with it the factors or the preconditioner, for the solves that its derivatives need.

A JAX program passes only arrays from its forward pass to its backward pass, and does not say when it drops them. So the
pattern keeps the contexts. Each has a private copy of the values that it was made from, and serves a solve only if that
has equal ones. The rest of this file decides how long they stay, which affects time and memory but no result.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._solvers.request import Context
from .._sparse.pattern import Pattern

# A derivative that JAX has traced may never run, so the contexts that wait for one need a limit. Their factors also
# count towards the budget in `sharing.py`.
MOST_KEPT = 32


@dataclass(eq=False)
class Kept:
    settings: Any
    tensors: list[Tensor]
    """Copies of the values and of any null vectors."""
    context: Context
    expected: int = 0
    """The solves for derivatives that are still to come."""
    request: Any = None
    """That of the latest solve."""
    lock: threading.Lock = field(default_factory=threading.Lock)

    def serves(self, settings: Any, tensors: Sequence[Tensor]) -> bool:
        pairs = zip(self.tensors, tensors, strict=True)
        return self.settings == settings and all(old.dtype == new.dtype and torch.equal(old, new) for old, new in pairs)


class Contexts:
    """Those of one pattern: the latest, and those that still expect a derivative. XLA may call from several threads."""

    def __init__(self) -> None:
        self._kept: list[Kept] = []  # The latest is first, which is the order in which a backward pass wants them.
        self._has_seen_adjoint = False
        self._lock = threading.Lock()

    @contextmanager
    def using(
        self, settings: Any, tensors: Sequence[Tensor], make: Callable[..., Context], role: str, expects: int
    ) -> Iterator[Kept]:
        """
        Args:
            make: make(*copies) is a new context, if none has these settings and tensors.
            expects: by how much this solve changes the number of those to come.
        """
        with self._lock:
            if (kept := self._found(settings, tensors, role)) is None:
                self._make_room(role)
                with torch.inference_mode(False):
                    copies = [tensor.clone() for tensor in tensors]
                kept = Kept(settings, copies, make(*copies))
            kept.expected = max(0, kept.expected + expects)
            self._kept = [kept, *(other for other in self._kept if other is not kept and other.expected)]
            self._has_seen_adjoint |= role == "adjoint"
        try:
            with kept.lock:
                yield kept
        except BaseException:  # The program ends here, so no derivative follows.
            with self._lock:
                self._kept = [other for other in self._kept if other is not kept]
            raise

    def _found(self, settings: Any, tensors: Sequence[Tensor], role: str) -> Kept | None:
        """A forward solve tries only the latest. Its values are usually new, and each comparison waits for a GPU."""
        candidates = self._kept[:1] if role == "forward" else self._kept
        return next((kept for kept in candidates if kept.serves(settings, tensors)), None)

    def _make_room(self, role: str) -> None:
        """New values after a backward pass begin the next step of a loop. What still waits from the last is then not
        needed, as when `jax.checkpoint` has run a forward solve twice for one adjoint."""
        if role == "forward" and self._has_seen_adjoint:
            self._kept, self._has_seen_adjoint = [], False
        self._kept = [kept for kept in self._kept if kept.expected][: MOST_KEPT - 1]


def contexts_of(pattern: Pattern) -> Contexts:
    """They refer to the pattern's structure, so in its `kept` they would form a cycle and be freed late."""
    return vars(pattern).setdefault("_contexts", Contexts())
