"""Routes every aten op on meta tensors through our layers.

The layers wrap the ops' meta kernels. A dispatch mode would be simpler, but it holds for one
thread, slows real devices down, and sends their composite ops along other paths.
"""

import enum
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from .. import _compat
from .._compat import Op
from . import shape_cache
from .holding import Patch

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
Proceed = Callable[[Arguments, Keywords], Any]
Layer = Callable[[Op, Arguments, Keywords, Proceed], Any]

# Their results hold no values, or share the input's storage although the schema does not say so.
_VALUELESS = ("empty", "new_empty", "_unsafe_view", "unsafe_split", "lift", "_efficientzero")
_SYMBOL_STAND_INS: dict[type, Any] = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}


class Depth(enum.IntEnum):
    """The order of the layers, outermost first."""

    DEVICE = 0
    VALUES = 1


class _ThreadState(threading.local):
    in_kernel = False


_thread = _ThreadState()
_layers: dict[Depth, Layer] = {}
_chain: list[tuple[Layer, ...]] = [()]
_lock = threading.Lock()


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for member in value:
            yield from tensors_in(member)


def arguments_by_name(op: Op, args: Arguments, kwargs: Keywords) -> Keywords:
    """The arguments that were given; the dispatcher leaves out those at their default."""
    return dict(zip(_argument_names(op), args, strict=False)) | kwargs


@functools.cache
def _argument_names(op: Op) -> tuple[str, ...]:
    return tuple(argument.name for argument in _compat.schema_of(op).arguments)


def with_numbers_as_tensors(op: Op, args: Arguments, device: str) -> Arguments:
    """The dispatcher hands ``x % 2`` to Python as a number, but wants a tensor back."""
    numbers = [
        position
        for position in _tensor_positions(op)
        if position < len(args) and not isinstance(args[position], torch.Tensor | None)
    ]
    if not numbers:
        return args
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    converted = list(args)
    for position in numbers:
        number: Any = _SYMBOL_STAND_INS.get(type(args[position]), args[position])
        dtype = torch.result_type(tensors[-1] if tensors else number, number)
        converted[position] = (
            torch.empty((), dtype=dtype, device=device)
            if device == "meta"
            else torch.full((), number, dtype=dtype, device=device)
        )
    return tuple(converted)


@functools.cache
def _tensor_positions(op: Op) -> tuple[int, ...]:
    arguments = enumerate(_compat.schema_of(op).arguments)
    return tuple(index for index, arg in arguments if isinstance(arg.type, torch.TensorType))


@functools.cache
def _names_to_intercept() -> list[str]:
    names = []
    for name in _compat.aten_op_names():
        if name.removeprefix("aten::").startswith(_VALUELESS):
            continue
        if _compat.has_kernel(name, "CompositeImplicitAutograd"):
            continue
        op = _compat.find_op(name)
        # Values belong to storages, so views need no help.
        if not op.is_view and torch.Tag.inplace_view not in op.tags:
            names.append(name)
    return names


def _kernel(op: Op, stock: Callable[..., Any], in_python: bool) -> Callable[..., Any]:
    def call_stock(args: Arguments, kwargs: Keywords) -> Any:
        return stock(*(args if in_python else with_numbers_as_tensors(op, args, "meta")), **kwargs)

    innermost = functools.partial(shape_cache.call, op, call_stock) if in_python else call_stock

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if _thread.in_kernel or not _chain[0] or _compat.in_fake_kernel():
            return call_stock(args, kwargs)
        if _is_symbolic(args):  # The compiler is making a fake tensor.
            return call_stock(args, kwargs)
        proceed: Proceed = innermost
        for layer in _chain[0]:
            proceed = functools.partial(_enter_layer, layer, op, proceed)
        _thread.in_kernel = True
        try:
            return proceed(args, kwargs)
        finally:
            _thread.in_kernel = False

    return kernel


def _is_symbolic(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return _compat.has_symbolic_layout(value)
    if isinstance(value, list | tuple):
        return any(map(_is_symbolic, value))
    return type(value) in _SYMBOL_STAND_INS


def _enter_layer(layer: Layer, op: Op, proceed: Proceed, args: Arguments, kwargs: Keywords) -> Any:
    return layer(op, args, kwargs, proceed)


def _install(patches: ExitStack) -> None:
    kernels = {}
    for name in _names_to_intercept():
        if stock := _compat.stock_meta_kernel(name):
            kernels[name] = _kernel(_compat.find_op(name), *stock)
    _compat.never_compiled(next(iter(kernels.values())))  # They share one code object.
    patches.callback(shape_cache.clear)
    patches.enter_context(_compat.registered("Meta", kernels))


_kernels: Patch[None] = Patch(_install)


@contextmanager
def intercepting(depth: Depth, layer: Layer) -> Iterator[None]:
    """Send ops on meta to ``layer(op, args, kwargs, proceed)``, but not those that they call."""
    with _kernels.held(None):
        _set_layer(depth, layer)
        try:
            yield
        finally:
            _set_layer(depth, None)


def _set_layer(depth: Depth, layer: Layer | None) -> None:
    with _lock:
        if layer is None:
            del _layers[depth]
        else:
            _layers[depth] = layer
        _chain[0] = tuple(_layers[key] for key in sorted(_layers, reverse=True))
