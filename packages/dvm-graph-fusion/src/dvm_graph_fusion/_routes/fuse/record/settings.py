"""torch's own modes and settings, which decide what ops a call runs, and if it may be replayed."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .... import _compat
from ...._targets import TARGETS
from ...defaults import SWITCH

_MONITORING: Any = getattr(sys, "monitoring", None)

Setting = tuple[str, Callable[[], Any]]


def common_settings() -> Iterator[Setting]:
    """Any call may depend on these."""
    yield from _named(_compat.COMMON_GETTERS)
    if torch.cuda.is_initialized():
        yield from _named(_compat.CUDA_GETTERS)
        yield "the float32 precision of matmul", _compat.float32_precision_getter("matmul")
    yield "autocast", _compat.is_any_autocast_on
    yield "the default device", _compat.FUNCTION_MODES.size
    if _compat.FUNCTION_MODES.size():
        yield "the default device", _compat.default_device_of_mode
    yield "the options of enable()", functools.partial(getattr, SWITCH, "options")


def rare_settings() -> Iterator[Setting]:
    """Plain arithmetic without autocast depends on none, and to check them costs a few ops."""
    yield from _named(_compat.CHOOSING_GETTERS)
    for op in ("conv", "rnn") if torch.cuda.is_initialized() else ():
        yield f"the float32 precision of {op}", _compat.float32_precision_getter(op)
    for device in filter(_compat.has_autocast, TARGETS):
        yield "autocast", functools.partial(torch.is_autocast_enabled, device)
        yield "autocast", functools.partial(torch.get_autocast_dtype, device)


def _named(names: list[str]) -> Iterator[Setting]:
    for name in names:
        if getter := _compat.native_function(name):
            yield f"torch's setting {name.strip('_')}", getter


def obstacle() -> str | None:
    """What else is watching this thread's ops or lines, and would miss those of a replay."""
    if sys.gettrace() is not None:
        return "a debugger or a coverage tool is on"
    if _MONITORING and (_MONITORING.get_tool(0) or _MONITORING.get_tool(1)):
        return "a debugger or a coverage tool is on"
    return _compat.what_watches_ops()
