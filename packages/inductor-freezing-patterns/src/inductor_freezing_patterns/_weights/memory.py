"""Notices writes to a storage, whichever tensor they go through.

A storage that is marked copy-on-write loses the mark when anyone asks for a pointer to write
through. That write copies nothing, because the clone that shared the storage is long gone.
"""

import functools
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .. import _compat
from .busy_threads import PossibleWriters
from .list_writes import LIST_WRITES

OWN_REFERENCES = 3  # a Memory's storage, borrowed and _whole
LENT = "is_piece_of_merged_weight"


class Memory:
    """A storage at one address."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.storage = tensor.untyped_storage()
        self.key = key_of(tensor)
        # Kernels ask for a writable pointer even to read, so they get a storage of their own.
        self.borrowed = self.storage[:]
        self._whole = bytes_of(self.storage)
        self.weights: weakref.WeakSet[Any] = weakref.WeakSet()
        self.writers = PossibleWriters()
        weakref.finalize(self, _compat.untraced(_leave), self._whole, self.key).atexit = False

    @property
    def is_lent(self) -> bool:
        return LENT in vars(self.storage)

    def view_like(self, tensor: torch.Tensor) -> torch.Tensor:
        return _placed(tensor, self.borrowed)

    def is_marked(self) -> bool:
        return _compat.is_copy_on_write(self._whole)

    def mark(self) -> bool:
        """Return False for memory that PyTorch does not own, which cannot be marked."""
        LIST_WRITES.show(self.storage.device, self)
        if self.is_marked():
            return True
        has_company = len(_compat.thread_frames()) > 1
        if has_company:  # The copy below must not fail half way.
            torch.empty_like(self._whole)
        try:
            clone = _compat.lazy_clone(self._whole)
        except RuntimeError:
            return False
        # A write while the clone exists moves the storage, and leaves the clone the old memory,
        # which graphs still read. Making the clone real settles which of the two has it.
        if has_company and clone.data_ptr() == self.key[1]:
            vars(self.borrowed)["owner"] = clone
        if _compat.resizing_breaks_marks():
            vars(self.storage)["resize_"] = functools.partial(_resize, weakref.ref(self.storage))
        return True

    def unmark(self) -> None:
        _forget(self.storage)

    def has_other_holders(self) -> bool:
        """Whether any tensor but the weights' own uses this storage."""
        return _compat.storage_use_count(self.storage) > self._idle_holders() + len(self.weights)

    def _idle_holders(self) -> int:
        """Ours, and the tensors that loaders leave behind as the bases of buffers."""
        tensors = (weight.tensor() for weight in self.weights)
        bases = sum(t is not None and _compat.has_private_base(t, self.key[0]) for t in tensors)
        return OWN_REFERENCES + bases

    def move_weights(self, storage: torch.UntypedStorage, is_unchanged: Callable[[], bool]) -> bool:
        """Have the weights use a copy of these bytes, unless another thread gets in between."""
        tensors = [weight.tensor() for weight in self.weights]
        if any(tensor is None for tensor in tensors):
            return False
        key = _compat.storage_key(bytes_of(storage))
        _move(tensors, self.key[0], storage)
        if is_unchanged() and _compat.storage_use_count(self.storage) == self._idle_holders():
            return True
        _move(tensors, key, self.storage)
        return False

    def is_private_file_mapping(self) -> bool:
        """As safetensors makes: its writes reach nobody else, so a copy can take its place."""
        if self.storage.device.type != "cpu":
            return False
        for line in Path("/proc/self/maps").read_text().splitlines():
            addresses, permissions, _, _, inode, *_ = line.split()
            start, stop = (int(address, 16) for address in addresses.split("-"))
            if start <= self.key[1] < stop:
                return permissions.endswith("p") and inode != "0"
        return False


def key_of(tensor: torch.Tensor) -> tuple[int, int]:
    return _compat.storage_key(tensor), _compat.storage_address(tensor)


def _move(tensors: list[torch.Tensor], origin: int, storage: torch.UntypedStorage) -> None:
    for tensor in tensors:
        if _compat.storage_key(tensor) == origin:
            placed = _placed(tensor, storage)
            if _compat.storage_key(tensor) == origin:  # Making that view let other threads run.
                tensor.data = placed


def _placed(tensor: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _forget(storage: torch.UntypedStorage) -> None:
    vars(storage).pop("resize_", None)
    storage.data_ptr()


def _leave(whole: torch.Tensor, key: tuple[int, int]) -> None:
    if key_of(whole) == key:  # else the mark belongs to the storage's new address
        _forget(whole.untyped_storage())


def _resize(reference: Any, size: int) -> torch.UntypedStorage:
    storage = reference()
    _forget(storage)
    return storage.resize_(size)
