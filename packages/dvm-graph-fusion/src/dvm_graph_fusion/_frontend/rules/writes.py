"""Ops that replace a part of a tensor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from ..._ir.builder import Term
from ..._ir.dtypes import BOOL, INT32, INT64
from ..._ir.errors import DeclinedError
from ..._ir.sizes import Shape, Size, replaced
from ..call import Call
from ..effects import copy_operands, is_assignment
from .operands import RefusedError
from .places import from_the_start, indices_of, listed, position_within, repeated_along, stored
from .registry import rule


@rule("slice_backward.default")
def slice_backward(
    call: Call, grad: Node, sizes: Any, dim: int, start: Any, end: Any, step: Any
) -> Term:
    return _placed(call, call.get(0).expand(call.shape), call.get(grad), dim, start, step)


@rule("select_backward.default")
def select_backward(call: Call, grad: Node, sizes: Any, dim: int, index: Any) -> Term:
    part = call.get(grad).reshape(replaced(call.shape, dim % len(call.shape), 1))
    return _placed(call, call.get(0).expand(call.shape), part, dim, index, 1)


@rule("slice_scatter.default", moves=True)
def slice_scatter(
    call: Call,
    x: Node,
    source: Node,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: Any = 1,
) -> Term:
    return _assigned(call, x, _source(call, source), dim, start or 0, step)


@rule("select_scatter.default", moves=True)
def select_scatter(call: Call, x: Node, source: Node, dim: int, index: Any) -> Term:
    part, dim = _source(call, source), dim % len(call.shape)
    if part.shape != (*call.shape[:dim], *call.shape[dim + 1 :]):
        raise RefusedError("a source of another shape than what it replaces")
    return _assigned(call, x, part.reshape(replaced(call.shape, dim, 1)), dim, index, 1)


@rule("index_copy.default", overwrites=True)
def index_copy(call: Call, x: Node, dim: int, index: Node, source: Node) -> Term:
    if not call.shape or not isinstance(dim, int):
        raise DeclinedError("an index into a single number, or along a dim that is not a constant")
    dim, places = dim % len(call.shape), listed(indices_of(call, index, INT64))
    if stored(call, source).shape != replaced(call.shape, dim, places.shape[0]):
        raise RefusedError("a source of another shape than the rows that it replaces")
    return _written(call, x, dim, places, source)


@rule("index_put.default", moves=True, overwrites=True)
def index_put(
    call: Call, x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool = False
) -> Term:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if accumulate or len(given) != 1:
        raise DeclinedError("a write that adds, or that has several indices")
    ((dim, index),) = given
    if call.dtype_of(index) is BOOL:
        return _masked(call, x, dim, call.get(index, BOOL), values)
    places = indices_of(call, index, INT32, INT64).to(INT64)
    if len(places.shape) > 1:
        raise DeclinedError("a write whose index is not a list")
    places = from_the_start(call, places, call.shape[dim])
    return _written(call, x, dim, listed(places), values, is_single=not places.shape)


def _masked(call: Call, x: Node, dim: int, mask: Term, values: Node) -> Term:
    """With one value for all the places, it does not matter how many there are."""
    rest = call.shape[dim + len(mask.shape) :]
    if not mask.shape or mask.shape != call.shape[dim : dim + len(mask.shape)]:
        raise RefusedError("a mask of another shape than its dims")
    shape = call.builder.describe(values).shape
    if len(shape) > len(rest) or call.dtype_of(values) is not call.dtype:
        raise DeclinedError("a write under a mask of a value for each place, or of another dtype")
    chosen = mask.reshape((*mask.shape, *[1] * len(rest)))
    return chosen.apply("where", call.rounded(values).expand(rest), call.get(x))


def _source(call: Call, source: Node) -> Term:
    if call.dtype_of(source) is not call.dtype:
        raise RefusedError("values of another dtype than their target")
    return call.held(source)


def _written(
    call: Call, x: Node, dim: int, places: Term, values: Node, is_single: bool = False
) -> Term:
    """An index that ``is_single`` has no dim in the values."""
    if torch.are_deterministic_algorithms_enabled():
        raise DeclinedError("a write whose order matters to deterministic algorithms")
    places, source = repeated_along(places, dim, call.shape), _source(call, values).to(call.dtype)
    shape = (*call.shape[:dim], *call.shape[dim + 1 :]) if is_single else places.shape
    if len(source.shape) > len(shape):
        raise DeclinedError("values of a higher rank than their target")
    return stored(call, x).scatter(dim, places, source.expand(shape).reshape(places.shape))


def _assigned(call: Call, x: Node, part: Term, dim: int, start: Any, step: Any) -> Term:
    if not _is_written_back(call.node):
        wide = call.dtype.computed_in
        return _placed(call, call.get(x), part.to(wide), dim, start, step)
    whole, part = stored(call, x), part.to(call.dtype)
    starts, steps = _window(call, whole, part, dim, start, step)
    dim %= len(whole.shape)
    old = _before_reshapes(whole.narrow(dim, starts[dim], part.shape[dim], steps[dim]))
    new = _before_reshapes(part)
    if new.position == old.position:  # as ``x[i] += y`` ends
        return whole
    if new.value.op == "place" and _without_ones(new.shape) == _without_ones(part.shape):
        base, source = map(call.builder.term, new.value.args)
        if _before_reshapes(base).position == old.position:
            return _placed_within(whole, part.shape, starts, steps, new, source)
    return whole.place(part, starts, steps)


def _is_written_back(node: Node) -> bool:
    """An assignment to an input is traced as scatters, and a copy of the last into the input."""
    for user in node.users:
        if copy_operands(user) or (is_assignment(user) and _is_written_back(user)):
            return True
    return False


def _before_reshapes(term: Term) -> Term:
    while term.value.op == "reshape":
        term = term.builder.term(term.value.args[0])
    return term


def _without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _placed_within(
    whole: Term, window: Shape, starts: list[Size], steps: list[Size], inner: Term, source: Term
) -> Term:
    """``x[i, j] = y`` is traced as a write to ``x[i]``, and a write of that to ``x``."""
    outer_dims = [dim for dim, size in enumerate(window) if size != 1]
    inner_dims = [dim for dim, size in enumerate(inner.shape) if size != 1]
    shape = list(window)
    for dim, inner_dim in zip(outer_dims, inner_dims, strict=True):
        start, step = inner.value.attr[inner_dim :: len(inner.shape)]
        starts[dim], steps[dim] = starts[dim] + start * steps[dim], steps[dim] * step
        shape[dim] = source.shape[inner_dim]
    return whole.place(source.reshape(shape), starts, steps)


def _window(
    call: Call, whole: Term, part: Term, dim: int, start: Any, step: Any
) -> tuple[list[Size], list[Size]]:
    rank = len(whole.shape)
    dim %= rank
    if replaced(part.shape, dim, whole.shape[dim]) != whole.shape:
        raise RefusedError("a source of another shape than what it replaces")
    first = position_within(call, start, call.result.shape[dim])
    return [*replaced((0,) * rank, dim, first)], [
        *replaced((1,) * rank, dim, call.builder.size(step))
    ]


def _placed(call: Call, whole: Term, part: Term, dim: int, start: Any, step: Any) -> Term:
    """Where it can be a cat, each element is written once, and what follows is fused with it."""
    starts, steps = _window(call, whole, part, dim, start, step)
    if step != 1:
        return whole.to(call.dtype).place(part.to(call.dtype), starts, steps)
    dim %= len(whole.shape)
    end = starts[dim] + part.shape[dim]
    before, after = (
        whole.narrow(dim, 0, starts[dim]),
        whole.narrow(dim, end, whole.shape[dim] - end),
    )
    return call.builder.cat([before, part, after], dim)
