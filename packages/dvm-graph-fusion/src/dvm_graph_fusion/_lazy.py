"""A cached property that a forked process can use."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


def cached_property(function: Callable[[Any], Result]) -> "functools.cached_property[Result]":
    """Python 3.11's has a lock for all instances, which a child could inherit taken."""
    cached = functools.cached_property(function)
    vars(cached)["lock"] = contextlib.nullcontext()
    return cached
