"""Loads at the places that an integer tensor gives, and ``arange``."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from ..._ir.builder import Term
from ..._ir.dtypes import INT32, INT64
from ..._ir.errors import DeclinedError
from ..._ir.sizes import at_most
from ..call import Call
from .operands import RefusedError
from .places import indices_of, listed, repeated_along, stored
from .registry import Role, rule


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
    return _selected(call, weight, 0, indices_of(call, indices, INT32, INT64))


@rule("index_select.default")
def index_select(call: Call, x: Node, dim: int, index: Node) -> Term:
    return _selected(call, x, _dim(call, x, dim), listed(indices_of(call, index, INT32, INT64)))


@rule("index.Tensor")
def index(call: Call, x: Node, indices: Sequence[Node | None]) -> Term:
    return _selected(call, x, *_only_index(call, x, indices))


@rule("gather.default")
def gather(call: Call, x: Node, dim: int, index: Node, sparse_grad: bool = False) -> Term:
    source, places, dim = stored(call, x), indices_of(call, index, INT32, INT64), _dim(call, x, dim)
    if len(places.shape) != len(source.shape):
        raise RefusedError("an index of another rank")
    for other, size in enumerate(places.shape):
        if other != dim:
            if not at_most(size, source.shape[other]):
                raise RefusedError("an index that is larger than its source")
            source = source.narrow(other, 0, size)
    return source.gather(dim, places)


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
    size = call.builder.size_as(call.builder.size(call.builder.describe(x).shape[dim]), INT64)
    return dim, places.apply("lt", 0).apply("where", places + size, places)


def _selected(call: Call, x: Node, dim: int, places: Term) -> Term:
    """The index's dims take the place of ``dim``."""
    source = stored(call, x)
    before, after = source.shape[:dim], source.shape[dim + 1 :]
    if not places.shape:
        return source.gather(dim, repeated_along(places, dim, source.shape))
    # All but its last are dims along which the source is repeated.
    *outer, _ = places.shape
    source = source.reshape((*before, *[1] * len(outer), *source.shape[dim:]))
    source = source.expand((*before, *outer, *source.shape[dim + len(outer) :]))
    places = places.reshape((*places.shape, *[1] * len(after)))
    return source.gather(
        dim + len(outer), places.expand((*before, *places.shape[: len(outer) + 1], *after))
    )
