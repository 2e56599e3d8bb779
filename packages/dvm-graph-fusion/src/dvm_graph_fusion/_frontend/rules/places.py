"""What the rules that read and write at given places share."""

from typing import Any

from torch.fx import Node

from ... import _compat
from ..._ir.builder import Term
from ..._ir.dtypes import INT64, DType
from ..._ir.errors import DeclinedError
from ..._ir.sizes import Shape, Size, product, replaced
from ..call import Call
from .operands import RefusedError


def stored(call: Call, x: Node) -> Term:
    return call.held(x).to(call.dtype_of(x))


def indices_of(call: Call, index: Node, *dtypes: DType) -> Term:
    if call.dtype_of(index) not in dtypes:
        raise RefusedError(f"an index of dtype {call.dtype_of(index)}")
    return call.held(index)


def listed(places: Term) -> Term:
    if len(places.shape) > 1:
        raise RefusedError("an index that is not a list")
    return places.reshape((product(places.shape),))


def from_the_start(call: Call, places: Term, length: Size) -> Term:
    """A negative place counts from the end."""
    wrapped = places + call.builder.size_as(length, INT64)
    return places.apply("lt", 0).apply("where", wrapped, places)


def repeated_along(places: Term, dim: int, shape: Shape) -> Term:
    """The same places for each position along the other dims."""
    count = product(places.shape)
    row = places.reshape(replaced((1,) * len(shape), dim, count))
    return row.expand(replaced(shape, dim, count))


def position_within(call: Call, index: Any, length: Any) -> Size:
    """A start that may be negative or out of range, as a place within ``length``."""
    number = call.builder.describe(index) if isinstance(index, Node) else index
    if _compat.statically_true(number >= 0) and _compat.statically_true(number <= length):
        return call.builder.size(number)
    if _compat.statically_true(number <= -length):
        return 0
    if _compat.statically_true(number < 0) and _compat.statically_true(-number <= length):
        return call.builder.size(length) + call.builder.size(number)
    raise DeclinedError("a start that cannot be proved in range")
