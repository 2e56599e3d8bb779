"""``fuse`` and ``unfuse``."""

import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from ..defaults import checked_options
from . import modules
from .callable import THREAD, Fused, location_of

Function = TypeVar("Function", bound=Callable[..., Any])
Model = TypeVar("Model", bound=torch.nn.Module)


def fuse(function: Function, **options: Any) -> Function:
    """Run a module or a function as fused kernels, with autograd, and always as eager would.

    A module is changed in place, and returned. A call is recorded as it runs, and later calls are
    replayed for as long as all that it could have read is unchanged. Any other call runs eagerly,
    and ``report()`` says why. The options are those of ``enable()``.
    """
    checked = checked_options(options)
    options = {name: getattr(checked, name) for name in options}
    if isinstance(function, torch.nn.Module):
        modules.install(function, options)
        return function
    if not callable(function):
        raise TypeError(f"fuse() takes a module or a function, not {type(function).__name__}")
    if isinstance(function, types.MethodType):  # A deep copy then binds it to the new object.
        method = types.MethodType(_fused_function(function.__func__, options), function.__self__)
        return cast(Function, method)
    return _fused_function(function, options)


def unfuse(module: Model) -> Model:
    """Undo ``fuse`` in a module and all its parts, and drop their recordings."""
    if not isinstance(module, torch.nn.Module):
        raise TypeError(
            f"unfuse() takes a module, not {type(module).__name__}; "
            "a fused function has the original as its __wrapped__"
        )
    modules.uninstall(module)
    return module


def _fused_function(function: Function, options: dict[str, Any]) -> Function:
    name = getattr(function, "__qualname__", type(function).__name__)
    fused = Fused(name, location_of(function), options, is_root=True)
    fused.function = function

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or THREAD.is_quiet:
            return function(*args, **kwargs)
        return fused.call(function, function, args, kwargs)

    return cast(Function, wrapper)
