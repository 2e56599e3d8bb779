"""Shows the writes of CUDA's kernels for lists of tensors, such as ``torch._foreach_lerp_``.

They write through read-only pointers, which leave a storage's mark. So every operator that writes
to a list gets one more kernel, just above the device's own, which takes the marks off.
"""

import functools
import threading
import weakref
from collections.abc import Collection
from typing import Any

import torch

from .. import _compat

DEVICES = {"cuda"}


class _ListWrites:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._library: torch.library.Library | None = None
        self._users: weakref.WeakSet[Any] = weakref.WeakSet()

    def show(self, device: torch.device, user: object) -> None:
        """Show the writes on this device, at least for as long as ``user`` lives."""
        if device.type not in DEVICES:
            return
        with self._lock:
            self._users.add(user)
            if self._library is None:
                self._library = _register()

    def stop_if_unused(self) -> None:
        with self._lock:
            if self._library is not None and not self._users:
                _compat.unregister(self._library)
                self._library = None


def _register() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for op, written in _compat.writers_of_lists().items():
        kernel = functools.partial(_compat.untraced(_write), op, written)
        # Every call passes this key, in inference mode too, and after subclasses are unwrapped.
        library.impl(op, kernel, "BackendSelect", with_keyset=True)
    return library


def _write(op: Any, written: Collection[int | str], keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    keys = _compat.device_keys(keys)
    try:
        return op.redispatch(keys, *args, **kwargs)
    finally:
        # Afterwards, so that another thread's refresh cannot set a mark before the write.
        for place in written if _compat.is_for_plain_tensors(keys) else ():
            tensors = args[place] if isinstance(place, int) else kwargs[place]
            for tensor in _compat.copy_on_write_among(tensors):
                tensor.untyped_storage().data_ptr()


LIST_WRITES = _ListWrites()
