"""Tells quickly whether any of some tensors has another storage, layout or mark.

Asking PyTorch takes four calls for each tensor, which is 3% of a small model's step. So this
compares the bytes in which PyTorch keeps those facts. It reads no meaning into them: a difference
only sends the caller to ask properly. How far they reach is found by experiment.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _compat
from .._shared.patching import missing_hook
from .recipes import real_tensors

WORD = 8
START = 2 * WORD  # past the table of methods and the reference counts
MAX_BYTES = 256
INLINE_DIMS = 5  # More sizes than this are kept elsewhere.

Change = Callable[[torch.Tensor], object]


class Headers:
    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        tensor_stop, storage_stop = extents()
        storages = {_compat.storage_key(t): t.untyped_storage() for t in tensors}
        # These keep the headers readable, without keeping the tensors' memory.
        self._references = _compat.weak_headers(tensors, storages.values())
        self._windows = [_window(_compat.tensor_key(tensor), tensor_stop) for tensor in tensors]
        self._windows += [_window(key, storage_stop) for key in storages]
        self._bytes = b"".join(self._windows)

    def are_unchanged(self) -> bool:
        return b"".join(self._windows) == self._bytes


def _window(address: int, stop: int) -> Any:
    return (ctypes.c_char * (stop - START)).from_address(address + START)


@functools.cache
def extents() -> tuple[int, int]:
    """Where the facts end in a tensor's header, and in a storage's."""

    def replace(view: Callable[[torch.Tensor], torch.Tensor]) -> Change:
        return lambda tensor: setattr(tensor, "data", view(tensor))

    last_dims = (2,) * INLINE_DIMS
    to_tensor = [
        replace(torch.clone),
        replace(lambda t: t.view(torch.int32)),
        replace(lambda t: t.as_strided(last_dims, t.stride(), 1)),
        replace(lambda t: t.as_strided(last_dims, (*t.stride()[:-1], 3))),
        replace(lambda t: t[..., :1]),
        replace(_compat.negated_view.get()),
    ]
    with real_tensors():
        tensor_stop = max(_reach(change, _compat.tensor_key) for change in to_tensor)
        return tensor_stop, _reach(torch.Tensor.data_ptr, _compat.storage_key, is_marked=True)


def _reach(change: Change, header: Callable[[torch.Tensor], int], is_marked: bool = False) -> int:
    """The end of the first word that shows the change. Nothing beyond it is read."""
    for stop in range(START + WORD, MAX_BYTES, WORD):
        tensor = torch.zeros((4,) * INLINE_DIMS, dtype=torch.float32, device="cpu")
        tensor = tensor[(slice(2),) * INLINE_DIMS].detach()
        if is_marked:
            _compat.lazy_clone(tensor)
        window = _window(header(tensor), stop)
        before = window.raw
        change(tensor)
        if window.raw != before:
            return stop
    raise missing_hook("tensor header that shows a tensor's storage and layout")
