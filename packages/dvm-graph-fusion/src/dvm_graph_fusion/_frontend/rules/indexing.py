"""Loads at the places that integer tensors give."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from ... import _compat
from ..._ir.builder import Term
from ..._ir.dtypes import INT32, INT64
from ..._ir.errors import DeclinedError
from ..._ir.sizes import Size, at_most, product
from ..call import Call
from .operands import RefusedError
from .places import from_the_start, indices_of, listed, repeated_along, stored
from .registry import rule


@rule("embedding.default", moves=True)
def embedding(call: Call, weight: Node, indices: Node, *args: Any, **kwargs: Any) -> Term:
    """Its other arguments are for the backward."""
    if len(call.builder.describe(weight).shape) != 2:
        raise RefusedError("a table that is not a matrix")
    return _selected(stored(call, weight), 0, indices_of(call, indices, INT32, INT64))


@rule("index_select.default", moves=True)
def index_select(call: Call, x: Node, dim: int, index: Node) -> Term:
    source, places = _with_a_dim(stored(call, x)), listed(indices_of(call, index, INT32, INT64))
    if not call.shape and places.shape != (1,):
        raise RefusedError("several indices into a single number")
    return _selected(source, _dim(source, dim), places)


@rule("index.Tensor", "_unsafe_index.Tensor", moves=True)
def index(call: Call, x: Node, indices: Sequence[Node | None]) -> Term:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not given or any(call.dtype_of(index) not in (INT32, INT64) for index in given.values()):
        raise DeclinedError("an index that is a mask")
    source, dims = stored(call, x), list(given)
    lengths = [source.shape[dim] for dim in dims]
    places = [from_the_start(call, call.get(given[dim], INT64), source.shape[dim]) for dim in given]
    if len(dims) == 1:
        return _selected(source, dims[0], places[0])
    others = [dim for dim in range(len(source.shape)) if dim not in given]
    # The index's dims come first, unless the dims that it replaces are neighbours.
    first = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    source = _merged(call, x, others[:first], dims, others[first:])
    return _selected(source, first, _linear_places(call, places, lengths), nested=True)


@rule("take.default")
def take(call: Call, x: Node, index: Node) -> Term:
    source = _merged(call, x, [], range(len(call.held(x).shape)), [])
    places = from_the_start(call, indices_of(call, index, INT64), source.shape[0])
    return _selected(source, 0, places, nested=True)


@rule("gather.default")
def gather(call: Call, x: Node, dim: int, index: Node, sparse_grad: bool = False) -> Term:
    source = _with_a_dim(stored(call, x))
    places, dim = _with_a_dim(indices_of(call, index, INT32, INT64)), _dim(source, dim)
    if len(places.shape) != len(source.shape):
        raise RefusedError("an index of another rank")
    for other, size in enumerate(places.shape):
        if other != dim:
            if not at_most(size, source.shape[other]):
                raise RefusedError("an index that is larger than its source")
            source = source.narrow(other, 0, size)
    return source.gather(dim, places)


def _with_a_dim(term: Term) -> Term:
    return term.reshape(term.shape or (1,))


def _dim(source: Term, dim: Any) -> int:
    if not isinstance(dim, int):
        raise DeclinedError("a dim that is not a constant")
    return dim % len(source.shape)


def _linear_places(call: Call, places: Sequence[Term], lengths: Sequence[Size]) -> Term:
    """Within several dims as one. It is -1, which fails, where any of them is out of range."""
    linear = call.builder.constant(0, INT64)
    checks: list[Term] = []
    for place, length in zip(places, lengths, strict=True):
        size = call.builder.size_as(length, INT64)
        linear = linear * size + place if checks else place
        checks += [place.apply("ge", 0), place.apply("lt", size)]
    return functools.reduce(lambda a, b: a.apply("and", b), checks).apply("where", linear, -1)


def _merged(
    call: Call, x: Node, before: Sequence[int], dims: Sequence[int], after: Sequence[int]
) -> Term:
    """A view of ``x`` with ``dims`` as one. An index has one stride, so theirs must nest."""
    source, (shape, strides, *_) = stored(call, x), call.builder.describe(x)
    long = [dim for dim in dims if source.shape[dim] != 1]
    for outer, inner in itertools.pairwise(long):
        if not _compat.statically_true(strides[outer] == strides[inner] * shape[inner]):
            raise DeclinedError("indices along dims that are apart in memory")
    if len(long) > 1:  # The strides are those of x, and not of what it is computed from.
        call.builder.stored_first.append(x)
    sizes = [[source.shape[dim] for dim in side] for side in (before, dims, after)]
    source = source.permute((*before, *dims, *after))
    return source.reshape((*sizes[0], product(sizes[1]), *sizes[2]))


def _selected(source: Term, dim: int, places: Term, nested: bool = False) -> Term:
    """The index's dims take the place of ``dim``."""
    before, after = source.shape[:dim], source.shape[dim + 1 :]
    if not places.shape:
        return source.gather(dim, repeated_along(places, dim, source.shape), nested)
    # All but its last are dims along which the source is repeated.
    *outer, _ = places.shape
    source = source.reshape((*before, *[1] * len(outer), *source.shape[dim:]))
    source = source.expand((*before, *outer, *source.shape[dim + len(outer) :]))
    places = places.reshape((*places.shape, *[1] * len(after)))
    places = places.expand((*before, *places.shape[: len(outer) + 1], *after))
    return source.gather(dim + len(outer), places, nested)
