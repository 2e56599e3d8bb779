"""Padding, as a cat along each padded dim."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch.fx import Node

from ... import _compat
from ..._ir.builder import Term
from ..._ir.errors import DeclinedError
from ..._ir.sizes import Size, replaced
from ..call import Call
from .operands import RefusedError, Takes
from .registry import rule
from .stencils import block_sums


def _overloads(name: str) -> list[str]:
    return [f"{name.format(rank)}.default" for rank in (1, 2, 3)]


@rule("constant_pad_nd.default")
def constant_pad(call: Call, x: Node, pad: Sequence[Any], value: Any = 0) -> Term:
    term, filler = call.get(x), call.rounded(value)
    lengths = call.builder.describe(x).shape
    for dim, *widths in _sides(call, pad):
        cuts = [0 if _is_positive(call, width) else -_number(call, width) for width in widths]
        if not _compat.statically_true(sum(cuts) < lengths[dim]):
            raise DeclinedError("padding that may cut all of a dim away")
        first, last = call.builder.shape(cuts)
        term = term.narrow(dim, first, term.shape[dim] - first - last)
        before, after = (
            filler.expand(replaced(term.shape, dim, call.builder.size(width) + cut))
            for width, cut in zip(widths, (first, last), strict=True)
        )
        term = call.builder.cat([before, term, after], dim)
    return term


@rule(*_overloads("reflection_pad{}d"), takes=Takes.NUMBERS)
def reflection_pad(call: Call, x: Node, pad: Sequence[Any]) -> Term:
    term, lengths = call.held(x), call.builder.describe(x).shape
    for dim, before, after in _constant_sides(call, pad):
        if not _compat.statically_true(max(before, after) < lengths[dim]):
            raise RefusedError("padding that is as long as its dim")
        parts = [term]
        if before > 0:
            parts.insert(0, term.narrow(dim, 1, before).flip(dim))
        if after > 0:
            parts.append(term.narrow(dim, term.shape[dim] - 1 - after, after).flip(dim))
        term = call.builder.cat(parts, dim).narrow(dim, max(-before, 0), call.shape[dim])
    return term


@rule(*_overloads("replication_pad{}d"), takes=Takes.NUMBERS)
def replication_pad(call: Call, x: Node, pad: Sequence[Any]) -> Term:
    term = call.held(x)
    for dim, before, after in _constant_sides(call, pad):
        head, tail = (
            term.narrow(dim, edge, 1).expand(replaced(term.shape, dim, max(width, 0)))
            for edge, width in ((0, before), (term.shape[dim] - 1, after))
        )
        term = call.builder.cat([head, term, tail], dim)
        term = term.narrow(dim, max(-before, 0), call.shape[dim])
    return term


@rule(*_overloads("reflection_pad{}d_backward"), takes=Takes.ONE_FLOAT)
def reflection_pad_backward(call: Call, grad: Node, x: Node, pad: Sequence[Any]) -> Term:
    """An edge shares a part with its neighbours, as each part may cost a kernel."""

    def folded(term: Term, dim: int, own: Size, mirrored: Size, width: int, edge: int) -> Term:
        places = call.builder.range(0, width + 1, 1)
        places = places.reshape(replaced((1,) * len(term.shape), dim, width + 1))
        mirror = term.narrow(dim, mirrored, width + 1).flip(dim)
        return term.narrow(dim, own, width + 1) + places.apply("ne", edge).apply("where", mirror, 0)

    term = call.get(grad)
    for dim, before, after in _constant_sides(call, pad):
        head, tail = (width + 1 if width else 0 for width in (before, after))
        parts = [_middle(call, term, dim, (before, after), (head, tail))]
        if before:
            parts.insert(0, folded(term, dim, before, 0, before, 0))
        if after:
            edge = term.shape[dim] - 1 - after
            parts.append(folded(term, dim, edge - after, edge, after, after))
        term = call.builder.cat(parts, dim)
    return term + 0  # Eager adds to zeros, which leaves no negative zero.


@rule(*_overloads("replication_pad{}d_backward"), takes=Takes.ONE_FLOAT)
def replication_pad_backward(call: Call, grad: Node, x: Node, pad: Sequence[Any]) -> Term:
    term = call.get(grad)
    for dim, before, after in _constant_sides(call, pad):
        parts = [_middle(call, term, dim, (before, after), (min(before, 1), min(after, 1)))]
        if before:
            parts.insert(0, block_sums(term.narrow(dim, 0, before + 1), {dim: (1, before + 1)}))
        if after:
            tail = term.narrow(dim, term.shape[dim] - 1 - after, after + 1)
            parts.append(block_sums(tail, {dim: (1, after + 1)}))
        term = call.builder.cat(parts, dim)
    return term + 0


def _middle(
    call: Call, grad: Term, dim: int, widths: tuple[int, int], borders: tuple[int, int]
) -> Term:
    """What is between the borders, to which the padding adds its gradient."""
    length = call.result.shape[dim]
    has_middle = _compat.statically_true(sum(borders) < length)
    if min(widths) < 0 or not (has_middle or _compat.statically_true(sum(borders) == length)):
        raise DeclinedError("padding that is negative, or whose two sides may meet")
    if grad.shape[dim] != call.shape[dim] + sum(widths):
        raise RefusedError("a gradient of another shape")
    return grad.narrow(dim, widths[0] + borders[0], call.shape[dim] - sum(borders))


def _sides(call: Call, pad: Sequence[Any]) -> Iterator[tuple[int, Any, Any]]:
    """Each padded dim, and the widths before and after it."""
    for pair in range(len(pad) // 2):
        yield len(call.shape) - 1 - pair, pad[2 * pair], pad[2 * pair + 1]


def _constant_sides(call: Call, pad: Sequence[Any]) -> Iterator[tuple[int, int, int]]:
    if not all(type(width) is int for width in pad):
        raise DeclinedError("padding that is not constant")
    return _sides(call, pad)


def _number(call: Call, width: Any) -> Any:
    return call.builder.describe(width) if isinstance(width, Node) else width


def _is_positive(call: Call, width: Any) -> bool:
    """A part that is empty in some calls would send those to the reference interpreter."""
    number = _number(call, width)
    if not (_compat.statically_true(number > 0) or _compat.statically_true(number <= 0)):
        raise DeclinedError("padding whose sign may change")
    return _compat.statically_true(number > 0)
