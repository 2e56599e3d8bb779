"""Turns freezing on and off."""

import contextlib
import functools

from . import _compat
from ._hooks import compiling, tracing
from ._options import Options
from ._shared.life_cycle import Handle, Switch, parse_options
from ._shared.passes import PackagePass, Stage, inductor_settings
from ._shared.patching import wrapped
from ._stock.attention_matches import apply_patterns
from ._stock.cumsum import guard_cumsums
from ._weights import headers
from ._weights.list_writes import LIST_WRITES


def current_options() -> Options:
    # Another thread may call disable() in the middle of a compile.
    return _SWITCH.options or Options()


def _install(patches: contextlib.ExitStack) -> None:
    _compat.check_hooks()
    headers.extents()
    patches.callback(LIST_WRITES.stop_if_unused)
    for hook, around in (
        (_compat.IS_PARAMETER_FREEZING, tracing.is_parameter_freezing),
        (_compat.CALL_BACKEND, functools.partial(tracing.call_backend, current_options)),
        (_compat.RESET, tracing.reset),
        (_compat.COMPILE_AHEAD_OF_TIME, compiling.compile_ahead_of_time),
        (_compat.COMPILE_FROZEN, functools.partial(compiling.compile_frozen, current_options)),
        (_compat.REPLACE_PARAMETERS, compiling.replace_parameters),
        (_compat.FREEZING_PASSES, functools.partial(compiling.freezing_passes, current_options)),
        (_compat.CONSTANT_FOLD, compiling.constant_fold),
        (_compat.APPLY_PATTERNS, apply_patterns),
    ):
        patches.enter_context(wrapped(hook.owner(), hook.name, around))
    # The pass also keeps graphs that were cached without these guards from being served.
    guard = PackagePass(Stage.FREEZING, guard_cumsums, None)
    patches.enter_context(inductor_settings(lambda: {"post_grad_custom_pre_pass": guard}))


_SWITCH: Switch[Options] = Switch(_install)


def enable(**options: bool | None) -> Handle:
    """Freeze the inference graphs of later compiles, and simplify attention in all of them.

    Each option names a rewrite: ``False`` turns it off, ``True`` applies it wherever it is right,
    and ``None``, the default, applies it where it was measured to pay. ``share_weights=True``
    makes merged parameters views of their merged weight. The result is a context manager, and calls
    nest.
    """
    return _SWITCH.enable(parse_options(Options, options))


def disable() -> None:
    """Undo every ``enable()``. Graphs that are already compiled keep following their weights."""
    _SWITCH.disable()


def is_enabled() -> bool:
    return _SWITCH.is_enabled()
