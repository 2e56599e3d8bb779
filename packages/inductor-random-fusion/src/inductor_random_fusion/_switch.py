"""Turns the pass on and off."""

from contextlib import ExitStack
from typing import Any

from ._options import Options
from ._shared.life_cycle import Handle, Switch, parse_options


def current_options() -> Options:
    return _SWITCH.options or Options()


def _install(patches: ExitStack) -> None:
    from ._capture import hooks  # Imported late: it registers operators with torch.

    hooks.install(patches, current_options)


_SWITCH: Switch[Options] = Switch(_install)


def enable(**options: Any) -> Handle:
    """Replace the random ops in later Inductor compiles. The handle is a context manager.

    ``stream="eager"`` (the default) draws the bits that eager PyTorch draws.
    ``stream="portable"`` draws Philox numbers that are the same on the CPU and the GPU.
    """
    return _SWITCH.enable(parse_options(Options, options))


def disable() -> None:
    """Undo every ``enable()``. Functions that are already compiled keep their stream."""
    _SWITCH.disable()


def is_enabled() -> bool:
    return _SWITCH.is_enabled()
