"""Checks, before each call of a frozen graph, that its constants are current."""

import ctypes
import hashlib
import threading
import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch

from .._compat import version_of, versions_hold
from .._ledger import LEDGER
from .constant import GRAVEYARD, Constant
from .headers import INLINE_DIMS, Headers
from .model_tensor import Weight
from .recipes import derive
from .store import STORE

WATCHES: weakref.WeakSet["WeightWatch"] = weakref.WeakSet()
"""Those that Dynamo holds as guards."""


class _Call(threading.local):
    """Passes from a guard to the graph that runs next in its thread."""

    epoch: list[Any] | None = None


_call = _Call()


class WeightWatch:
    """A Dynamo guard. It passes if the constants are current, or could be made so.

    ``kept`` are tensors that nothing else holds. ``fixed`` are the constants that the compiled code
    cannot follow to other memory.
    """

    def __init__(
        self, constants: Collection[Constant], kept: object, *, fixed: Collection[Constant]
    ) -> None:
        self._weights = list({weight for constant in constants for weight in constant.weights})
        self._held: object = (constants, kept)
        self._fixed = weakref.WeakSet(fixed)
        self._snapshot: _Snapshot | None = None
        self._failure: str | None = None
        # Dynamo insists that the call being compiled passes, whatever was written meanwhile.
        self._first_call: tuple[int, object] | None = (threading.get_ident(), self._held)
        self._is_reported = False
        for constant in constants:
            constant.watches.add(self)
        for failure in {constant.failure for constant in constants}:
            if failure:
                self.expire(failure)

    def __call__(self, frame_locals: object) -> bool:
        _call.epoch = GRAVEYARD.epoch
        snapshot = self._snapshot
        if (snapshot and snapshot.holds()) or self._catch_up():
            return True
        if self._first_call and self._first_call[0] == threading.get_ident():
            return True
        _call.epoch = None
        return False

    def around(self, compiled: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
        """The graph as a function that keeps its constants alive while it runs."""

        def run(args: list[Any]) -> Any:
            if _call.epoch is None and not self(None):  # The caller has skipped Dynamo's guards.
                raise RuntimeError(f"this frozen graph must be compiled again: {self._failure}")
            _held = _call.epoch, self._first_call
            _call.epoch = self._first_call = None
            return compiled(args)

        return run

    def expire(self, reason: str) -> None:
        """Fail from now on, and let the constants go. The collector may call this at any time."""
        if self._failure is None:
            self._failure, self._snapshot = reason, None
            held, self._held, self._weights = self._held, None, []
            GRAVEYARD.bury(held)

    def constant_has_moved(self, constant: Constant) -> None:
        if constant in self._fixed:
            self.expire("a weight has moved to other memory, and the graph holds its address")

    def _catch_up(self) -> bool:
        with STORE.lock:
            was_live = self._failure is None
            if was_live and STORE.catch_up(self._weights) and self._failure is None:
                LEDGER.applied("weight refresh")
            is_settled = not any(w.memory.writers and w.is_copied for w in self._weights)
            self._snapshot = _Snapshot.of(self._weights) if is_settled else None
            if self._failure is None:
                return True
            self._snapshot = None
            if not self._is_reported:
                self._is_reported = True
                LEDGER.declined("weight refresh", f"compiling again: {self._failure}")
            return False


class _Snapshot:
    """What the weights looked like, in the form that is quickest to compare."""

    def __init__(self, weights: list[Weight], tensors: list[torch.Tensor]) -> None:
        self._generation, self._headers = STORE.generation, Headers(tensors)
        pairs = list(zip(weights, tensors, strict=True))
        self._versions = [(w.tensor, version_of(tensor)) for w, tensor in pairs if w.is_copied]
        self._many_dims = [w for w, tensor in pairs if tensor.dim() > INLINE_DIMS]

    @classmethod
    def of(cls, weights: list[Weight]) -> "_Snapshot | None":
        """None if another thread has changed a weight since the store looked."""
        tensors = [weight.tensor() for weight in weights]
        if any(tensor is None for tensor in tensors):
            return None
        snapshot = cls(weights, tensors)
        is_late = any(w.has_moved() or (w.is_copied and w.was_written()) for w in weights)
        return None if is_late else snapshot

    def holds(self) -> bool:
        if not versions_hold(self._versions):
            return False
        for weight in self._many_dims:
            if weight.has_moved():
                return False
        # The generation comes last, because the store moves it before it sets a mark again.
        return self._headers.are_unchanged() and self._generation == STORE.generation


def fingerprints(weights: Collection[Weight]) -> list[Constant]:
    """For code that has the weights' values built in: constants that fail if a value changes.

    A mark also goes when a weight is only read, as by ``torch.save``, which is worth no recompile.
    """
    constants = list(STORE.constants([derive(_digest, weight) for weight in weights], {}).values())
    for constant in constants:
        constant.is_fixed = True
    return constants


def _digest(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.contiguous().cpu()
    content = (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())
    return torch.tensor(list(hashlib.sha256(content).digest()), dtype=torch.uint8, device="cpu")
