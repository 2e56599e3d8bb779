"""Patches of PyTorch that last for one compile, and that other threads do not see."""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def in_this_thread(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Send calls of a module's or a class's own function to ``around(original, ...)``.

    Dynamo's lock keeps two threads from doing this at once.
    """
    stored, thread = vars(owner)[name], threading.get_ident()

    def chosen(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return around(stored, *args, **kwargs)
        return stored(*args, **kwargs)

    is_module = isinstance(owner, types.ModuleType)
    is_method = not is_module and isinstance(stored, types.FunctionType)
    # A config module's own __setattr__ takes only the names of settings.
    assign = functools.partial((types.ModuleType if is_module else type).__setattr__, owner, name)
    assign(chosen if is_method else staticmethod(chosen))
    try:
        yield
    finally:
        assign(stored)
