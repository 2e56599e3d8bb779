"""Keeps a compiled graph's constants in step with the weights that they were made from."""

import collections
import itertools
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from .._options import LEDGER, DeclinedError
from .recipes import Recipe, Source, evaluate, real_tensors

Seen = tuple[torch.Tensor, int, int | None]
"""A tensor with its version and, unless it is a witness, its address."""


class WeightWatch:
    """A Dynamo guard. It passes if the constants are current, or could be made so in place.

    ``constants`` is None if the compiled code holds values that no recipe covers; then any change
    costs a recompile. A witness is a tensor whose version moves when its sources are written,
    although their own versions do not.
    """

    def __init__(
        self,
        sources: Iterable[Source],
        constants: Mapping[Recipe, torch.Tensor] | None,
        witnesses: Iterable[tuple[torch.Tensor, Sequence[torch.Tensor]]],
    ) -> None:
        self._constants = constants
        # Tensors that share memory need not share a version counter.
        by_storage = collections.defaultdict(list)
        for source in filter(lambda source: can_watch(source.tensor), sources):
            by_storage[_storage(source.tensor)].append(source)
        stored = [source.tensor for group in by_storage.values() for source in group]
        self._seen: list[Seen] = [(tensor, tensor._version, tensor.data_ptr()) for tensor in stored]
        self._affected = [group for group in by_storage.values() for _ in group]
        for witness, tensors in witnesses:
            affected = [s for t in tensors if can_watch(t) for s in by_storage.get(_storage(t), ())]
            if affected and not witness.is_inference():
                self._seen.append((witness, witness._version, None))
                self._affected.append(affected)
        self._positions = {id(seen[0]): index for index, seen in enumerate(self._seen)}
        self._lock = threading.Lock()
        self._is_spent = False
        OPTIMIZER_HOOK.add(self)

    def __call__(self, frame_locals: object) -> bool:
        # This runs before every call, and a plain loop is faster than comparing lists.
        for tensor, version, address in self._seen:
            if tensor._version != version or (address is not None and tensor.data_ptr() != address):
                return self._catch_up()
        return not self._is_spent

    def mark_changed(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            if (position := self._positions.get(id(tensor))) is not None:
                self._seen[position] = (tensor, -1, self._seen[position][2])

    def _catch_up(self) -> bool:
        with self._lock:
            if self._is_spent:
                return False
            try:
                self._refresh()
            except Exception as error:  # such as a lack of memory, half way through
                LEDGER.declined("weight refresh", f"compiling again: {error}")
                self._is_spent, self._constants = True, None
            return not self._is_spent

    def _refresh(self) -> None:
        if any(at is not None and tensor.data_ptr() != at for tensor, _, at in self._seen):
            raise DeclinedError("a weight has moved to other memory")
        current = [(tensor, tensor._version, address) for tensor, _, address in self._seen]
        moved = [new[1] != old[1] for new, old in zip(current, self._seen, strict=True)]
        changed = {s for group in itertools.compress(self._affected, moved) for s in group}
        if any(_layout(source.tensor) != _layout(source.alias) for source in changed):
            raise DeclinedError("a weight has changed its shape or layout")
        if self._constants is None:
            raise DeclinedError("a pattern or kernel from elsewhere has used the weights' values")
        stale = [recipe for recipe in self._constants if not changed.isdisjoint(recipe.sources)]
        for recipe, value in evaluate(stale):
            _overwrite(self._constants[recipe], value)
        self._seen = current
        LEDGER.applied("weight refresh")


def can_watch(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_inference()


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _overwrite(constant: torch.Tensor, value: torch.Tensor) -> None:
    """Give the constant a new value at its old address, which CUDA graphs have recorded."""
    with real_tensors():
        if constant.is_mkldnn:
            constant.data = value  # MKL's packed form does not survive being copied.
        elif _layout(constant) != _layout(value):
            raise DeclinedError("a constant has changed its layout")
        elif _storage(constant) != _storage(value):  # else both are views of the model's tensor
            constant.untyped_storage().copy_(value.untyped_storage())


class _OptimizerHook:
    """Fused optimizers, and those that write through ``.data``, move no version counter."""

    def __init__(self) -> None:
        self.watches: weakref.WeakSet[WeightWatch] = weakref.WeakSet()
        self._handle: RemovableHandle | None = None

    def add(self, watch: WeightWatch) -> None:
        self.watches.add(watch)
        if self._handle is None:
            self._handle = register_optimizer_step_post_hook(torch.compiler.disable(self._stepped))

    def remove_if_unused(self) -> None:
        if self._handle is not None and not self.watches:
            self._handle.remove()
            self._handle = None

    def _stepped(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        for watch in list(self.watches):
            for group in optimizer.param_groups:
                watch.mark_changed(group["params"])


OPTIMIZER_HOOK = _OptimizerHook()
