"""One of a model's tensors, as recipes read it."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from .. import _compat
from .._ledger import DeclinedError
from .memory import Memory, bytes_of, key_of
from .recipes import Source

KERNEL_ALIGNMENT = 16

_memories: weakref.WeakValueDictionary[tuple[int, int], Memory] = weakref.WeakValueDictionary()


class HeldError(DeclinedError):
    """A weight cannot move to memory of its own just now."""


class Weight(Source):
    """It does not keep the tensor alive, and follows it to new memory."""

    def __init__(self, tensor: torch.Tensor, on_deletion: Callable[["Weight"], None]) -> None:
        this = weakref.ref(self)

        def deleted(reference: object) -> None:
            if weight := this():
                on_deletion(weight)

        self.tensor: Callable[[], Any] = weakref.ref(tensor, deleted)
        self.constants: weakref.WeakSet[Any] = weakref.WeakSet()
        self.is_lost = False
        self.refusals = 0
        """How many times running it could not be watched, and was copied again instead."""
        self._form = _form(tensor)
        self._attach(tensor)
        super().__init__(self.value)

    def _attach(self, tensor: torch.Tensor) -> None:
        self.memory: Memory = _memories.get(key_of(tensor)) or Memory(tensor)
        _memories[self.memory.key] = self.memory
        self.memory.weights.add(self)
        self.value = self.memory.view_like(tensor)
        self._version = _compat.version_of(tensor)

    @property
    def is_copied(self) -> bool:
        """Whether a write leaves some constant behind. Views of the weight need no telling."""
        return any(constant.copies(self) for constant in self.constants)

    def has_moved(self) -> bool:
        tensor = self.tensor()
        return (
            tensor is None
            or _form(tensor) != self._form
            or key_of(tensor) != self.memory.key
            or tensor.storage_offset() != self.value.storage_offset()
        )

    def was_written(self) -> bool:
        tensor = self.tensor()
        if tensor is None or not self.memory.is_marked():
            return True
        return _compat.version_of(tensor) != self._version

    def follow(self) -> None:
        """Take up the tensor's new memory, if compiled code can read it as it read the old."""
        tensor = self.tensor()
        if tensor is None:
            raise DeclinedError("a weight has been deleted")
        if _form(tensor) != self._form or not is_plain(tensor):
            raise DeclinedError("a weight has changed its shape, layout, dtype or device")
        address = self.value.data_ptr()
        self.memory.weights.discard(self)
        self._attach(tensor)
        if tensor.is_cuda and (self.value.data_ptr() - address) % KERNEL_ALIGNMENT:
            raise DeclinedError("a weight has moved to an address with another alignment")

    def watch(self) -> None:
        """Notice the writes from now on. This may move the weight, and others in its storage."""
        if not self.memory.mark():
            self._take_ownership()
        self.note_version()
        self.refusals = 0
        # An operator that is running holds the tensor, or one that shares its storage.
        if self.memory.has_other_holders() or _compat.tensor_use_count(self.tensor()) > 1:
            self.memory.writers.note_other_threads()

    def note_version(self) -> None:
        self._version = _compat.version_of(self.tensor())

    def _take_ownership(self) -> None:
        memory = self.memory
        if not (memory.is_lent or memory.is_private_file_mapping()):
            raise DeclinedError("its memory is shared, pinned or borrowed, so writes go unseen")
        if not memory.has_other_holders():
            copy = Memory(bytes_of(memory.borrowed.clone()))
            copy.mark()

            def is_unchanged() -> bool:
                is_equal = torch.equal(bytes_of(memory.borrowed), bytes_of(copy.borrowed))
                return is_equal or not copy.is_marked()

            if memory.move_weights(copy.storage, is_unchanged):
                _memories[copy.key] = copy
                self.follow()
                self.memory.mark()
                return
        raise HeldError("its memory is borrowed, and other tensors keep it from moving")


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is a strided tensor with a version counter, and all its elements in memory."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_inference():
        return False
    if tensor.is_quantized or tensor.is_conj() or tensor.is_neg() or tensor.is_meta:
        return False
    return tensor.untyped_storage().nbytes() > 0 or tensor.numel() == 0


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    signs = tensor.is_conj(), tensor.is_neg()
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride(), signs
