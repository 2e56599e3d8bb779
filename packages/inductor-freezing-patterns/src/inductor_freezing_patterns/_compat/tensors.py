"""Tensors and their storages."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from .lookup import hook

is_fake = hook("_subclasses.fake_tensor", "is_fake")
suggest_memory_format = hook("_prims_common", "suggest_memory_format")
lazy_clone = hook("_C", "_VariableFunctions._lazy_clone")
negated_view = hook("_C", "_VariableFunctions._neg_view")
is_transformed = hook("_C._functorch", "is_functorch_wrapped_tensor")
thread_frames = sys._current_frames
is_copy_on_write = hook("_C", "_is_cow_tensor")
storage_address = hook("_C", "_data_address")

_storage_use_count = hook("_C", "_storage_Use_Count")
_weak_tensor = hook("_C", "_WeakTensorRef")


def storage_key(tensor: torch.Tensor) -> int:
    """Tells storages apart, fake ones too."""
    return tensor.untyped_storage()._cdata


def inner_tensors(tensor: Any) -> list[torch.Tensor]:
    """The plain tensors inside a traceable subclass."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return []
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    tensors = (part for part in parts if isinstance(part, torch.Tensor))
    return [plain for part in tensors for plain in inner_tensors(part) or [part]]


def storage_use_count(storage: torch.UntypedStorage) -> int:
    return _storage_use_count(storage._cdata)


def tensor_use_count(tensor: Any) -> int:
    return tensor._use_count()


def has_private_base(tensor: torch.Tensor, storage: int) -> bool:
    """Whether the tensor is a view of one, in this storage, that nothing else can reach."""
    if tensor._base is None or storage_key(tensor._base) != storage:
        return False
    with torch.inference_mode(False):
        return _holders_of_base(tensor) == _holders_of_base(torch.empty(1, device="cpu")[:1])


def _holders_of_base(view: Any) -> tuple[int, int]:
    return view._base._use_count(), sys.getrefcount(view._base)


def packed_bytes(tensor: torch.Tensor) -> int:
    return torch.ops.mkldnn._nbytes(tensor)


def tensor_key(tensor: torch.Tensor) -> int:
    """The address of the tensor's C++ object, as ``storage_key`` is of the storage's."""
    return tensor._cdata


def weak_headers(tensors: Iterable[torch.Tensor], storages: Iterable[Any]) -> list[Any]:
    """References that keep those C++ objects allocated, though not alive."""
    return [*map(_weak_tensor.get(), tensors), *map(StorageWeakRef, storages)]


@functools.cache
def resizing_breaks_marks() -> bool:
    """Some releases cannot write to a storage that was resized while it was copy-on-write."""
    tensor = torch.zeros(1, device="cpu")
    lazy_clone(tensor)
    tensor.untyped_storage().resize_(64)
    try:
        tensor.data_ptr()
    except RuntimeError:
        return True
    return False


_native_mark_test = functools.cache(is_copy_on_write.get)


def copy_on_write_among(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    return filter(_native_mark_test(), tensors)


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def versions_hold(expected: Iterable[tuple[Callable[[], Any], int]]) -> bool:
    """Whether each weakly held tensor is alive, and still has the version beside it."""
    # This runs before every call, and a plain loop is faster than comparing lists.
    for reference, version in expected:
        tensor = reference()
        if tensor is None or tensor._version != version:
            return False
    return True
