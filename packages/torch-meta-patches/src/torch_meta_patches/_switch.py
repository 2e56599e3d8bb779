"""Turns all the patches on and off together."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ._compiler.graphs import (
    patch_fallback_node_due_to_unsupported_type,
    prepare_freezing,
    specialize_float,
)
from ._compiler.sub_byte import patch_dtype_abbrs, patch_dtype_to_type
from ._device.autocast import support_autocast_for_meta
from ._device.imitation import behave_like_device
from ._device.masked_scatter import patch_masked_scatter
from ._ledger import LEDGER
from ._options import Options
from ._shared.life_cycle import Handle, parse_options
from ._values.tracking import assume_unknown_values, track_known_values

_lock = threading.RLock()
_open: dict[Handle, ExitStack] = {}


def enable(**options: Any) -> Handle:
    """Apply every patch but the two Dynamo settings, at once and for all threads.

    The options are ``like`` ("cuda" or "cpu"), ``max_known_elements``, ``assume`` ("balanced" or
    "nonzero") and ``strict``. The handle is a context manager that undoes this call.
    """
    chosen = parse_options(Options, options)
    with _lock, ExitStack() as patches:
        for patch in (
            patch_masked_scatter(),
            support_autocast_for_meta(chosen.like),
            behave_like_device(chosen.like),
            track_known_values(chosen.max_known_elements),
            assume_unknown_values(chosen.assume, chosen.strict),
            patch_dtype_abbrs(),
            patch_dtype_to_type(),
            patch_fallback_node_due_to_unsupported_type(),
        ):
            patches.enter_context(patch)
        if not _open:
            LEDGER.clear()
        handle = Handle(_release)
        _open[handle] = patches.pop_all()
        return handle


def _release(handle: Handle) -> None:
    with _lock:
        if patches := _open.pop(handle, None):
            patches.close()


def disable() -> None:
    """Undo every ``enable()``."""
    with _lock:
        for handle in reversed(list(_open)):
            _release(handle)


def is_enabled() -> bool:
    return bool(_open)


@contextmanager
def patch_torch(**options: Any) -> Iterator[None]:
    """``enable(**options)`` together with ``specialize_float`` and ``prepare_freezing``."""
    with enable(**options), specialize_float(), prepare_freezing():
        yield
