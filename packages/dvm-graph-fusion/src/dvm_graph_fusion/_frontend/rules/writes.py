"""Ops that replace a part of a tensor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from ..._ir.builder import Term
from ..._ir.dtypes import INT32, INT64
from ..._ir.errors import DeclinedError
from ..._ir.sizes import replaced
from ..call import Call
from .operands import RefusedError
from .places import indices_of, listed, position_within, repeated_along, stored
from .registry import rule

WRITES = ("aten.index_copy.default", "aten.index_put.default")
"""They pay only where the result may take its operand's memory."""


@rule("slice_backward.default")
def slice_backward(
    call: Call, grad: Node, sizes: Any, dim: int, start: Any, end: Any, step: Any
) -> Term:
    return _placed(call, call.get(0).expand(call.shape), call.get(grad), dim, start, step)


@rule("select_backward.default")
def select_backward(call: Call, grad: Node, sizes: Any, dim: int, index: Any) -> Term:
    part = call.get(grad).reshape(replaced(call.shape, dim % len(call.shape), 1))
    return _placed(call, call.get(0).expand(call.shape), part, dim, index, 1)


@rule("slice_scatter.default")
def slice_scatter(
    call: Call,
    x: Node,
    source: Node,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: Any = 1,
) -> Term:
    return _placed(call, call.get(x), call.get(source), dim, start or 0, step)


@rule("index_copy.default")
def index_copy(call: Call, x: Node, dim: int, index: Node, source: Node) -> Term:
    dim, places = _dim(call, x, dim), listed(indices_of(call, index, INT64))
    if stored(call, source).shape != replaced(call.shape, dim, places.shape[0]):
        raise RefusedError("a source of another shape than the rows that it replaces")
    return _written(call, x, dim, places, source)


@rule("index_put.default")
def index_put(
    call: Call, x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool = False
) -> Term:
    dim, places = _only_index(call, x, indices)
    if accumulate or len(places.shape) != 1:
        raise DeclinedError("a write that adds, or whose index is not a list")
    return _written(call, x, dim, places, values)


def _placed(call: Call, whole: Term, part: Term, dim: int, start: Any, step: Any) -> Term:
    if step != 1:
        raise DeclinedError("a step other than 1")
    dim %= len(whole.shape)
    first = position_within(call, start, call.result.shape[dim])
    end = first + part.shape[dim]
    pieces = [whole.narrow(dim, 0, first), part, whole.narrow(dim, end, whole.shape[dim] - end)]
    return call.builder.cat(pieces, dim)


def _written(call: Call, x: Node, dim: int, places: Term, values: Node) -> Term:
    if call.dtype_of(values) is not call.dtype:
        raise RefusedError("values of another dtype than their target")
    if torch.are_deterministic_algorithms_enabled():
        raise DeclinedError("a write whose order matters to deterministic algorithms")
    places, source = repeated_along(places, dim, call.shape), stored(call, values)
    if len(source.shape) > len(places.shape):
        raise DeclinedError("values of a higher rank than their target")
    return stored(call, x).scatter(dim, places, source.expand(places.shape))


def _only_index(call: Call, x: Node, indices: Sequence[Node | None]) -> tuple[int, Term]:
    """Its dim, and its places, of which the negative ones count from the end."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) != 1 or call.dtype_of(given[0][1]) not in (INT32, INT64):
        raise DeclinedError("several indices at once, or a mask")
    ((dim, index),) = given
    places = call.get(index, INT64)
    size = call.builder.size_as_integer(call.builder.size(call.builder.describe(x).shape[dim]))
    return dim, places.apply("lt", 0).apply("where", places + size, places)


def _dim(call: Call, x: Node, dim: Any) -> int:
    rank = len(call.builder.describe(x).check().shape)
    if not rank or not isinstance(dim, int):
        raise DeclinedError("an index into a single number, or along a dim that is not a constant")
    return dim % rank
