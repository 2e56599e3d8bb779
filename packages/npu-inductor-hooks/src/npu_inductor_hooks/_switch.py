"""All the hooks at once."""

from contextlib import ExitStack
from typing import Any

from ._hooks.base import HOOKS
from ._options import Options
from ._shared.life_cycle import Handle, parse_options


def enable(**options: Any) -> Handle:
    """Switch every hook on. The handle, or leaving its ``with`` block, undoes this call alone."""
    parse_options(Options, options)
    with ExitStack() as stack:
        for hook in HOOKS:
            stack.enter_context(hook.enable())
        handles = stack.pop_all()
    return Handle(lambda _: handles.close())


def disable() -> None:
    """Switch every hook off, however it was switched on."""
    for hook in reversed(HOOKS):
        hook.disable()


def is_enabled() -> bool:
    """Whether any hook is on."""
    return any(hook.is_on for hook in HOOKS)
