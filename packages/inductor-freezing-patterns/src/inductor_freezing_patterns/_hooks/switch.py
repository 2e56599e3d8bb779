"""What ``enable()`` installs."""

import contextlib
import functools

from .. import _compat
from .._options import Options
from .._shared.life_cycle import Switch
from .._shared.passes import PackagePass, Stage, inductor_settings
from .._shared.patching import wrapped
from .._stock.attention import apply_patterns
from .._stock.cumsum import guard_cumsums
from .._weights import headers
from .._weights.list_writes import LIST_WRITES
from . import dynamo, inductor


def _options() -> Options:
    # Another thread may call disable() in the middle of a compile.
    return SWITCH.options or Options()


def _install(patches: contextlib.ExitStack) -> None:
    _compat.check_hooks()
    headers.extents()
    patches.callback(LIST_WRITES.stop_if_unused)
    for hook, around in (
        (_compat.IS_PARAMETER_FREEZING, dynamo.is_parameter_freezing),
        (_compat.CALL_BACKEND, functools.partial(dynamo.call_backend, _options)),
        (_compat.RESET, dynamo.reset),
        (_compat.COMPILE_AHEAD_OF_TIME, inductor.compile_ahead_of_time),
        (_compat.COMPILE_FROZEN, functools.partial(inductor.compile_frozen, _options)),
        (_compat.REPLACE_PARAMETERS, inductor.replace_parameters),
        (_compat.FREEZING_PASSES, functools.partial(inductor.freezing_passes, _options)),
        (_compat.CONSTANT_FOLD, inductor.constant_fold),
        (_compat.APPLY_PATTERNS, apply_patterns),
    ):
        patches.enter_context(wrapped(hook.owner(), hook.name, around))
    # The pass also keeps graphs that were cached without these guards from being served.
    guard = PackagePass(Stage.FREEZING, guard_cumsums, None)
    patches.enter_context(inductor_settings(lambda: {"post_grad_custom_pre_pass": guard}))


SWITCH: Switch[Options] = Switch(_install)
