"""Remembers what Python meta kernels returned: they are slow, and a model repeats its layers."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from .._compat import Op, schema_of, short_name

MAX_ENTRIES = 20_000
_PLAIN_TYPES = (int, float, bool, str, torch.dtype, torch.device, torch.layout, torch.memory_format)

Recipe = Callable[[tuple[Any, ...]], Any]
_recipes: dict[Hashable, Recipe] = {}


class _UncacheableError(Exception):
    pass


def clear() -> None:
    _recipes.clear()


def call(op: Op, kernel: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        key = (op, _describe(args), _describe(tuple(kwargs.items())), torch.get_default_dtype())
    except _UncacheableError:
        return kernel(args, kwargs)
    if recipe := _recipes.get(key):
        return recipe(args)
    result = kernel(args, kwargs)
    if recipe := _recipe(op, args, result):
        if len(_recipes) >= MAX_ENTRIES:
            clear()
        _recipes[key] = recipe
    return result


def _describe(value: Any) -> tuple[Any, ...]:
    if isinstance(value, torch.Tensor):
        if not value.is_meta or value.is_conj() or value.is_neg():
            raise _UncacheableError
        return (value.shape, value.stride(), value.dtype)
    if isinstance(value, list | tuple):
        return tuple([_describe(member) for member in value])
    if value is None or isinstance(value, _PLAIN_TYPES):
        return (type(value), value)
    raise _UncacheableError


def _recipe(op: Op, args: tuple[Any, ...], result: Any) -> Recipe | None:
    name = short_name(op)
    if schema_of(op).is_mutable:
        in_place = name.endswith("_") and result is args[0]
        return (lambda later_args: later_args[0]) if in_place else None
    outputs = result if isinstance(result, tuple) else (result,)
    # slice_scatter and its kin copy their input's whole storage, which the key does not describe.
    if name.endswith("_scatter") or not all(_is_fresh(output, args) for output in outputs):
        return None
    layouts = [(output.shape, output.stride(), output.dtype) for output in outputs]
    several = isinstance(result, tuple)

    def allocate(_: tuple[Any, ...]) -> Any:
        made = [
            torch.empty_strided(shape, stride, dtype=dtype, device="meta")
            for shape, stride, dtype in layouts
        ]
        return tuple(made) if several else made[0]

    return allocate


def _is_fresh(output: Any, args: tuple[Any, ...]) -> bool:
    if type(output) is not torch.Tensor or not output.is_meta or output.layout != torch.strided:
        return False
    storage = output.untyped_storage()
    return (
        storage.nbytes() == output.nbytes
        and not output.is_conj()
        and not any(isinstance(a, torch.Tensor) and a.untyped_storage() is storage for a in args)
    )
