"""Picks one place in each row by comparing positions, so that it needs no indexed write."""

from typing import Any

from torch.fx import Node

from ..._ir.builder import EXACT_FLOAT_INTEGERS, Builder, Term
from ..._ir.dtypes import BOOL, INT32, INT64
from ..._ir.errors import DeclinedError
from ..._ir.sizes import Shape, Size, replaced
from ..call import Call
from .operands import RefusedError
from .registry import rule


def quick_positions(builder: Builder, count: Size) -> Term:
    """0, 1, 2 ... in float32 where that is exact, as the machines are faster in it."""
    if type(count) is int and count <= EXACT_FLOAT_INTEGERS:
        return builder.range(0, count, 1)
    return builder.positions(count)


def checked(places: Term, count: Size) -> Term:
    return places.apply("checked_index", places.builder.size_as(count, places.dtype))


def one_hot(places: Term, dim: int, shape: Shape) -> Term:
    """Whether each element is at its row's place. ``places`` has size 1 along ``dim``."""
    positions = quick_positions(places.builder, shape[dim])
    along = positions.reshape(replaced((1,) * len(shape), dim, shape[dim]))
    return along.apply("eq", places.to(along.dtype))


def _is_written(call: Call, dim: int, index: Node) -> Term:
    if call.dtype_of(index) not in (INT32, INT64):
        raise RefusedError(f"an index of dtype {call.dtype_of(index)}")
    places, shape = call.get(index, INT64), call.shape
    if not shape or places.shape != replaced(shape, dim % len(shape), 1):
        raise DeclinedError("a scatter of other than one element to each row")
    return one_hot(checked(places, shape[dim]), dim % len(shape), shape)


def _source(call: Call, source: Node, index: Node) -> Term:
    if call.dtype_of(source) is not call.dtype:
        raise RefusedError("operands of different dtypes")
    if call.get(source).shape != call.held(index).shape:
        raise DeclinedError("a scatter of part of its source")
    return call.get(source)


@rule("scatter.src")
def scatter(call: Call, x: Node, dim: int, index: Node, src: Node) -> Term:
    """The backward of ``max`` along a dim is such a scatter."""
    return _is_written(call, dim, index).apply("where", _source(call, src, index), call.get(x))


@rule("scatter.value")
def scatter_number(call: Call, x: Node, dim: int, index: Node, value: Any) -> Term:
    return _is_written(call, dim, index).apply("where", call.rounded(value), call.get(x))


@rule("scatter_add.default")
def scatter_add(call: Call, x: Node, dim: int, index: Node, src: Node) -> Term:
    """Likewise, the backward of gathering each row's label."""
    is_written, term = _is_written(call, dim, index), call.get(x)
    total = term.apply("or" if call.dtype is BOOL else "add", _source(call, src, index))
    return is_written.apply("where", total, term)
