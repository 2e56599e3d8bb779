"""Writes that AOTAutograd gets wrong.

It turns a write into a copy, which takes what eager refuses. Through ``expand`` it adds up changes.
The checks see ATen ops on their way to functionalization, however the program spells them.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ... import _compat
from ..._compat import OpOverload, tree_leaves, tree_map
from ..._frontend import effects
from ..._frontend.description import Description
from ..thread_patch import in_this_thread

# An attribute of a traced view that was taken from a tensor with repeated elements.
_FROM_REPEATS = "_dvm_from_repeats"


class MustRunEagerlyError(Exception):
    """Ends a compile, so that nothing is cached."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason  # FX's interpreter adds to the message.


def checked_writes() -> contextlib.AbstractContextManager[None]:
    """Raises ``MustRunEagerlyError`` from the tracer."""
    return in_this_thread(*_compat.FUNCTIONALIZE.place(), _dispatch)


def _dispatch(
    original: Callable[..., Any], mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    if effects.writes(op) and torch.Tag.inplace_view not in op.tags:
        _check(op, args, kwargs or {})
    result = original(mode, op, types, args, kwargs)
    if effects.may_give_view(op) and _is_traced(args[0]) and _leads_to_repeats(args[0]):
        for view in filter(_is_traced, tree_leaves(result)):
            if _compat.storage_identity(view) == _compat.storage_identity(args[0]):
                setattr(view, _FROM_REPEATS, True)
    return result


def _check(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> None:
    targets = list(filter(_is_traced, tree_leaves(effects.written_values(op, args, kwargs))))
    operands = tree_leaves((args, kwargs))
    if any(map(_leads_to_repeats, targets)):
        raise MustRunEagerlyError("a write to an expanded tensor")
    if _may_narrow(op, targets, operands) and _refuses_dtypes(op, args, kwargs):
        raise MustRunEagerlyError(f"eager refuses the dtypes of {op}")
    if op.name().startswith("aten::_foreach_") and _writes_for_another_member(args):
        raise MustRunEagerlyError("a list op that writes to what another of its members reads")
    if _overlap_in_part(targets, list(filter(_is_traced, operands))):
        raise MustRunEagerlyError(
            "a write to memory that overlaps an operand, which eager may refuse"
        )


def _writes_for_another_member(args: Any) -> bool:
    """Eager does the members in turn, and tracing does them all from the old values."""
    targets, places = args[0], defaultdict(list)
    for arg in args:
        members = enumerate(arg) if isinstance(arg, list | tuple) else [(-1, arg)]
        for number, tensor in members:
            if _is_traced(tensor):
                places[_compat.storage_identity(tensor)].append((number, _extent(tensor)))
    for number, target in enumerate(targets):
        if _is_traced(target):
            start, stop = _extent(target)
            for other, (low, high) in places[_compat.storage_identity(target)]:
                if other != number and start < high and low < stop:
                    return True
    return False


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    """In bytes, with any gaps."""
    start = _compat.size_hint(tensor.storage_offset(), unknown=0)
    reach = sum(
        (_compat.size_hint(size, unknown=2) - 1) * _compat.size_hint(stride, unknown=1)
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return start * tensor.itemsize, (start + reach + 1) * tensor.itemsize


def _is_traced(value: Any) -> bool:
    """A subclass comes here again as the tensors inside it."""
    return _compat.is_functional(value) and value.layout is torch.strided and not value.is_nested


def _leads_to_repeats(tensor: torch.Tensor) -> bool:
    return getattr(tensor, _FROM_REPEATS, False) or _repeats_elements(tensor)


def _repeats_elements(tensor: torch.Tensor) -> bool:
    """In the example. A stride that depends on data is taken to be a dense tensor's."""
    sizes = [_compat.size_hint(size, unknown=2) for size in tensor.shape]
    strides = [_compat.size_hint(stride, unknown=-1) for stride in tensor.stride()]
    if 0 in sizes:
        return False
    reach = 0
    for stride, size in sorted(zip(strides, sizes, strict=True)):
        if size > 1 and stride >= 0:
            if stride <= reach:
                return True
            reach += stride * (size - 1)
    return False


def _may_narrow(op: OpOverload, targets: list[torch.Tensor], operands: list[Any]) -> bool:
    if torch.Tag.pointwise not in op.tags and not op.name().startswith("aten::_foreach_"):
        return False
    has_complex = any(
        value.is_complex() if isinstance(value, torch.Tensor) else isinstance(value, complex)
        for value in operands
    )
    return has_complex or not all(target.is_floating_point() for target in targets)


def _refuses_dtypes(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> bool:
    with _compat.without_tensor_modes():
        args, kwargs = tree_map(_for_promotion, (args, kwargs))
        for argument in _compat.schema_of(op).arguments:
            if argument.is_out:
                for result in tree_leaves(kwargs[argument.name]):
                    result.resize_(0)
        try:
            op(*args, **kwargs)
        except RuntimeError:
            return True
    return False


def _for_promotion(value: Any) -> Any:
    """A stand-in that keeps just what type promotion looks at."""
    if isinstance(value, torch.Tensor):
        return torch.ones((1,) * min(value.dim(), 1), dtype=value.dtype, device="cpu")
    return {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}.get(type(value), value)


class _Span(NamedTuple):
    """The bytes of a tensor without gaps, in the example."""

    start: int
    stop: int
    strides: list[int]

    def overlaps_in_part(self, other: "_Span") -> bool:
        return self != other and self.start < other.stop and other.start < self.stop


def _overlap_in_part(targets: list[torch.Tensor], operands: list[torch.Tensor]) -> bool:
    """Eager looks only at tensors without gaps."""
    spans: dict[int, list[_Span]] = {}
    for operand in operands:
        if span := _dense_span(operand):
            spans.setdefault(_compat.storage_identity(operand), []).append(span)
    for target in targets:
        ours = _dense_span(target)
        if ours and any(map(ours.overlaps_in_part, spans[_compat.storage_identity(target)])):
            return True
    return False


def _dense_span(tensor: torch.Tensor) -> _Span | None:
    shape = tuple(_compat.size_hint(size, unknown=0) for size in tensor.shape)
    strides = tuple(map(_compat.size_hint, tensor.stride()))
    description = Description(shape, strides, tensor.dtype, tensor.device)
    start = _compat.size_hint(tensor.storage_offset(), unknown=-1)
    if start < 0 or description.is_empty or not description.is_dense:
        return None
    return _Span(
        start * tensor.itemsize,
        (start + description.elements) * tensor.itemsize,
        [stride for size, stride in zip(shape, strides, strict=True) if size > 1],
    )
