"""The life cycle that the hooks share.

torch_npu patches Inductor at its import and again at the first compile, which may be before or
after a hook goes on. So a hook is applied when it goes on, and again before each compile.
"""

import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from .. import _compat
from .._compat import Target
from .._ledger import LEDGER
from .._shared.life_cycle import Handle, Switch
from .._shared.patching import wrapped

HOOKS: list["Hook"] = []

Around = Callable[..., Any]
"""Takes the original function, then its arguments."""

_lock = threading.RLock()


class Hook:
    """A subclass says what to wrap, and may keep other state in step through ``apply``."""

    name: str

    def __init__(self) -> None:
        self._switch: Switch[None] = Switch(self._install)
        self._patches: ExitStack | None = None
        self._wrappers: list[Any] = []
        HOOKS.append(self)

    def wraps(self) -> Mapping[Target, Around]:
        """The first is the one that the doctor reports."""
        raise NotImplementedError

    def apply(self, patches: ExitStack) -> None:
        """Does whatever is not done yet, and puts the undoing on ``patches``."""
        for target, around in self.wraps().items():
            target.resolve()
            for module, function in _compat.holders(target.name):
                if not self._is_ours(function):
                    patches.enter_context(wrapped(module, target.name, around))
                    self._wrappers.append(getattr(module, target.name))

    @property
    def is_on(self) -> bool:
        return self._patches is not None

    def enable(self) -> Handle:
        return self._switch.enable(None)

    def disable(self) -> None:
        self._switch.disable()

    def _is_ours(self, function: Any) -> bool:
        while function is not None and function not in self._wrappers:
            function = getattr(function, "__wrapped__", None)
        return function is not None

    def _install(self, stack: ExitStack) -> None:
        stack.enter_context(_BEFORE_EACH_COMPILE.enable(None))
        stack.callback(self._remove)
        with _lock:
            self._patches = ExitStack()
            self.apply(self._patches)
            _forget_answers()
        LEDGER.applied(self.name, "switched on")

    def _remove(self) -> None:
        with _lock:
            patches, self._patches = self._patches, None
            if patches is not None:
                patches.close()
            self._wrappers.clear()
            _forget_answers()


def refresh() -> None:
    with _lock:
        for hook in HOOKS:
            if hook._patches is not None:
                hook.apply(hook._patches)
        _forget_answers()


def _forget_answers() -> None:
    for function in _compat.memoised_answers():
        while function is not None:
            getattr(function, "cache_clear", lambda: None)()
            function = getattr(function, "__wrapped__", None)


def _mark_cache_key(graph: Any, hooks_on: tuple[str, ...]) -> None:
    """A pass that changes nothing. Its uuid keeps graphs built under other hooks apart."""


def _install_before_each_compile(stack: ExitStack) -> None:
    _compat.load_inductor()
    from .._shared.passes import PackagePass, Stage, inductor_settings

    def settings() -> dict[str, PackagePass]:
        refresh()
        hooks_on = tuple(hook.name for hook in HOOKS if hook.is_on)
        marker = PackagePass(Stage.BEFORE_AUTOGRAD, _mark_cache_key, hooks_on)
        return {"post_grad_custom_pre_pass": marker}

    stack.enter_context(inductor_settings(settings))


_BEFORE_EACH_COMPILE: Switch[None] = Switch(_install_before_each_compile)
