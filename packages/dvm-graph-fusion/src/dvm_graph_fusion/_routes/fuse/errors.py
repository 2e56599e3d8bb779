"""Why a call is not replayed."""

import warnings
from typing import NamedTuple


class UnreplayableError(Exception):
    """The call must run eagerly; the message says why."""


class Reason(NamedTuple):
    text: str
    location: str = ""
    """The user's file and line. Without one, it is where the callable is defined."""


def explain(error: Exception) -> str:
    """Any other error is a fault of ours, which must cost the user nothing but speed."""
    if isinstance(error, UnreplayableError):
        return str(error)
    if not isinstance(error, RecursionError | MemoryError):
        message = f"dvm-graph-fusion failed on a call: {error!r}. It runs eagerly."
        warnings.warn(message, stacklevel=1)
    return f"fuse() failed on it: {error!r}"
