"""Loads and writes at the places that an integer tensor gives, and ``arange``."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from ..._ir.builder import Term
from ..._ir.dtypes import INT32, INT64, DType
from ..._ir.errors import DeclinedError
from ..._ir.sizes import Shape, at_most, product, replaced
from ..call import Call
from .operands import RefusedError
from .registry import Role, rule

WRITES = ("aten.index_copy.default", "aten.index_put.default")
"""They pay only where the result may take its operand's memory."""


@rule("arange.default", role=Role.CONSTANT)
def arange(call: Call, end: Any, **options: Any) -> Term:
    return arange_from(call, 0, end, **options)


@rule("arange.start", "arange.start_step", role=Role.CONSTANT)
def arange_from(call: Call, start: Any, end: Any, step: Any = 1, **options: Any) -> Term:
    if any(type(number) is not int for number in (start, end, step)) or options.get("pin_memory"):
        raise DeclinedError("a range whose numbers are not constant integers")
    if call.dtype.is_reduced or not (call.dtype.is_floating or call.dtype.is_integer):
        raise DeclinedError(f"a range in {call.dtype}")
    if call.shape == (1,) and call.dtype.is_integer:
        return call.builder.constant(start, call.dtype, call.shape)
    return call.builder.range(start, call.shape[0], step).to(call.dtype)


@rule("embedding.default")
def embedding(call: Call, weight: Node, indices: Node, *args: Any, **kwargs: Any) -> Term:
    """Its other arguments are for the backward."""
    if len(call.builder.describe(weight).shape) != 2:
        raise RefusedError("a table that is not a matrix")
    return _selected(call, weight, 0, _indices(call, indices, INT32, INT64))


@rule("index_select.default")
def index_select(call: Call, x: Node, dim: int, index: Node) -> Term:
    return _selected(call, x, _dim(call, x, dim), _listed(_indices(call, index, INT32, INT64)))


@rule("index.Tensor")
def index(call: Call, x: Node, indices: Sequence[Node | None]) -> Term:
    return _selected(call, x, *_only_index(call, x, indices))


@rule("gather.default")
def gather(call: Call, x: Node, dim: int, index: Node, sparse_grad: bool = False) -> Term:
    source, places, dim = _stored(call, x), _indices(call, index, INT32, INT64), _dim(call, x, dim)
    if len(places.shape) != len(source.shape):
        raise RefusedError("an index of another rank")
    for other, size in enumerate(places.shape):
        if other != dim:
            if not at_most(size, source.shape[other]):
                raise RefusedError("an index that is larger than its source")
            source = source.narrow(other, 0, size)
    return source.gather(dim, places)


@rule("index_copy.default")
def index_copy(call: Call, x: Node, dim: int, index: Node, source: Node) -> Term:
    dim, places = _dim(call, x, dim), _listed(_indices(call, index, INT64))
    if _stored(call, source).shape != replaced(call.shape, dim, places.shape[0]):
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


def _stored(call: Call, x: Node) -> Term:
    return call.held(x).to(call.dtype_of(x))


def _indices(call: Call, index: Node, *dtypes: DType) -> Term:
    if call.dtype_of(index) not in dtypes:
        raise RefusedError(f"an index of dtype {call.dtype_of(index)}")
    return call.held(index)


def _listed(places: Term) -> Term:
    if len(places.shape) > 1:
        raise RefusedError("an index that is not a list")
    return places.reshape((product(places.shape),))


def _dim(call: Call, x: Node, dim: Any) -> int:
    rank = len(call.builder.describe(x).check().shape)
    if not rank or not isinstance(dim, int):
        raise DeclinedError("an index into a single number, or along a dim that is not a constant")
    return dim % rank


def _only_index(call: Call, x: Node, indices: Sequence[Node | None]) -> tuple[int, Term]:
    """Its dim, and its places, of which the negative ones count from the end."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) != 1 or call.dtype_of(given[0][1]) not in (INT32, INT64):
        raise DeclinedError("several indices at once, or a mask")
    ((dim, index),) = given
    places = call.get(index, INT64)
    size = call.builder.size_as_integer(call.builder.size(call.builder.describe(x).shape[dim]))
    return dim, places.apply("lt", 0).apply("where", places + size, places)


def _along(places: Term, dim: int, shape: Shape) -> Term:
    """The same places for each position along the other dims."""
    count = product(places.shape)
    listed = places.reshape(replaced((1,) * len(shape), dim, count))
    return listed.expand(replaced(shape, dim, count))


def _selected(call: Call, x: Node, dim: int, places: Term) -> Term:
    """The index's dims take the place of ``dim``."""
    source = _stored(call, x)
    before, after = source.shape[:dim], source.shape[dim + 1 :]
    if not places.shape:
        return source.gather(dim, _along(places, dim, source.shape))
    # All but its last are dims along which the source is repeated.
    *outer, _ = places.shape
    source = source.reshape((*before, *[1] * len(outer), *source.shape[dim:]))
    source = source.expand((*before, *outer, *source.shape[dim + len(outer) :]))
    places = places.reshape((*places.shape, *[1] * len(after)))
    return source.gather(
        dim + len(outer), places.expand((*before, *places.shape[: len(outer) + 1], *after))
    )


def _written(call: Call, x: Node, dim: int, places: Term, values: Node) -> Term:
    if call.dtype_of(values) is not call.dtype:
        raise RefusedError("values of another dtype than their target")
    if torch.are_deterministic_algorithms_enabled():
        raise DeclinedError("a write whose order matters to deterministic algorithms")
    places, source = _along(places, dim, call.shape), _stored(call, values)
    if len(source.shape) > len(places.shape):
        raise DeclinedError("values of a higher rank than their target")
    return _stored(call, x).scatter(dim, places, source.expand(places.shape))
