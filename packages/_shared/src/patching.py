"""Reversible patches that wrap an attribute and delegate to it."""

import _imp
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

SUPPORTED_TORCH = "2.11 to 2.16"


class MissingHookError(RuntimeError):
    """The installed torch lacks a private name that the package needs."""


def missing_hook(hook: str) -> MissingHookError:
    version = getattr(sys.modules.get("torch"), "__version__", "(not importable)")
    return MissingHookError(
        f"torch {version} has no {hook}; the supported versions are {SUPPORTED_TORCH}"
    )


def require(module: str, attribute: str = "") -> Any:
    """Return a module, or a dotted attribute of it, or say which hook is missing."""
    try:
        found: Any = importlib.import_module(module)
        for name in filter(None, attribute.split(".")):
            found = getattr(found, name)
    except (ImportError, AttributeError) as error:
        raise missing_hook(f"{module}.{attribute}" if attribute else module) from error
    return found


class LazyName(NamedTuple):
    """A name whose module is imported only when it is asked for."""

    module: str
    path: str = ""

    def get(self) -> Any:
        return require(self.module, self.path)

    def place(self) -> tuple[Any, str]:
        """The module or class that holds it, and its name there."""
        self.get()
        owner, _, name = self.path.rpartition(".")
        return require(self.module, owner), name


@contextmanager
def wrapped(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Send calls of ``owner.name`` to ``around(original, *args, **kwargs)``.

    For a module, copies that other modules imported by value are patched too. A wrapper that
    somebody has wrapped in turn cannot be taken out on exit, so it becomes a pass-through.
    """
    active = True

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if active:
            return around(original, *args, **kwargs)
        return original(*args, **kwargs)

    with _exclusively():
        original = getattr(owner, name)
        inherited = name not in vars(owner)
        functools.update_wrapper(wrapper, original)
        # update_wrapper does not carry these over from a memoised function.
        for method in ("cache_clear", "cache_info"):
            if hasattr(original, method):
                setattr(wrapper, method, getattr(original, method))
        for holder in _holders(owner, name, original):
            setattr(holder, name, wrapper)
    try:
        yield
    finally:
        with _exclusively():
            active = False
            # The mark points at the wrapper itself, because functools.wraps copies attributes.
            vars(wrapper)["_retired_patch"] = wrapper
            restored = _skip_retired(original)
            for holder in _holders(owner, name, wrapper):
                if holder is owner and inherited:
                    delattr(holder, name)
                else:
                    setattr(holder, name, restored)


@contextmanager
def _exclusively() -> Iterator[None]:
    """Keeps two packages in two threads from overwriting each other's wrapper.

    The copies of this file share no state, so they use Python's import lock. Import nothing inside.
    """
    _imp.acquire_lock()
    try:
        yield
    finally:
        _imp.release_lock()


def _holders(owner: Any, name: str, value: Any) -> list[Any]:
    """The owner, and for a module every other module, where ``name`` is ``value``."""
    holders = [owner] if getattr(owner, name, None) is value else []
    if isinstance(owner, ModuleType):
        for module in list(sys.modules.values()):
            # Going round getattr keeps lazy modules from importing anything.
            is_other_module = issubclass(type(module), ModuleType) and module is not owner
            if is_other_module and object.__getattribute__(module, "__dict__").get(name) is value:
                holders.append(module)
    return holders


def _skip_retired(function: Any) -> Any:
    while getattr(function, "_retired_patch", None) is function:
        function = vars(function)["__wrapped__"]
    return function
