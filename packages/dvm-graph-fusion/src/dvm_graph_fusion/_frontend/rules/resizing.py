"""Interpolation, one dim at a time. The places that it reads are worked out as eager does."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ... import _compat
from ..._ir.builder import Term
from ..._ir.dtypes import FLOAT32, FLOAT64, INT32, dtype_named
from ..._ir.errors import DeclinedError
from ..._ir.sizes import Shape, Size, exact_quotient, replaced
from ..call import Call
from . import probes
from .operands import RefusedError, Takes
from .places import repeated_along, stored
from .registry import rule
from .stencils import block_sums, is_vectorised_by_aten, total

LINEAR = ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")
# Beyond it, the backward of a linear interpolation reads too many elements for each result.
MAX_LINEAR_FACTOR = 2
# Fewer channels than these do not fill a vector.
FEW_CHANNELS = 8
# ATen has a kernel for results whose sides add up to no more.
SMALL_RESULT = 128


class Side(NamedTuple):
    """A dim that is resized."""

    dim: int
    length: Size
    new_length: Size
    factor: float | None
    """As the user gave it, which need not be the ratio of the lengths."""

    @property
    def whole_factor(self) -> int | None:
        ratio = exact_quotient(self.new_length, self.length)
        return ratio if isinstance(ratio, int) and self.factor in (None, ratio) else None


def _overloads(name: str) -> list[str]:
    return [f"{name.format(rank)}.default" for rank in (1, 2, 3)]


@rule(*_overloads("upsample_nearest{}d"), *_overloads("_upsample_nearest_exact{}d"))
def nearest(call: Call, x: Node, size: Any, *factors: Any) -> Term:
    if not (call.dtype.is_floating or call.dtype is dtype_named("uint8")):
        raise RefusedError("an operand that is not a float")

    def stage(term: Term, side: Side) -> Term:
        if (times := _repeats(call, side)) is not None:
            before, after = term.shape[: side.dim + 1], term.shape[side.dim + 1 :]
            term = term.reshape((*before, 1, *after)).expand((*before, times, *after))
            return term.reshape((*before[:-1], side.new_length, *after))
        places = (_counted(call, side.new_length) + _centre(call)) * _scale(call, side)
        return _at(
            call, term, side.dim, places.apply("floor").apply("minimum", _last(call, side.length))
        )

    return _in_stages(call, x, _sides(call.held(x).shape, call.shape, factors), stage)


@rule(
    *_overloads("upsample_nearest{}d_backward"),
    *_overloads("_upsample_nearest_exact{}d_backward"),
    takes=Takes.FLOATS,
)
def nearest_backward(call: Call, grad: Node, size: Any, shape: Any, *factors: Any) -> Term:
    term, blocks = call.get(grad), {}
    for side in _sides(call.shape, term.shape, factors):
        if side.whole_factor is None or _repeats(call, side) is None:
            raise DeclinedError("a scattered sum, as the factor is not whole")
        blocks[side.dim] = side.length, side.whole_factor
    return block_sums(term, blocks) + 0  # Eager adds to zeros, which leaves no negative zero.


@rule(*(f"{name}.default" for name in LINEAR))
def linear(call: Call, x: Node, size: Any, aligns_corners: bool, *factors: Any) -> Term:
    def stage(term: Term, side: Side) -> Term:
        places = _counted(call, side.new_length)
        return total(
            _at(call, term, side.dim, place).to(FLOAT32) * _along(weight, side.dim, term.shape)
            for place, weight in _neighbours(call, side, places, aligns_corners)
        )

    sides = _linear_sides(call, call.held(x).shape, call.shape, factors)
    return _in_stages(call, x, sides, stage)


@rule(*(f"{name}_backward.default" for name in LINEAR))
def linear_backward(
    call: Call, grad: Node, size: Any, shape: Any, aligns_corners: bool, *factors: Any
) -> Term:
    """An element reached only the results of its own block and of the two beside that."""

    def shares(term: Term, side: Side, times: int, number: int) -> list[Term]:
        """From the result that is so far from the start of each element's block."""
        own = _counted(call, side.length)
        wanted = own * times + number
        result = wanted.apply("maximum", 0).apply("minimum", _last(call, side.new_length))
        (low, low_weight), (high, high_weight) = _neighbours(call, side, result, aligns_corners)
        exists = result.apply("eq", wanted)
        is_low, is_high = (place.apply("eq", own).apply("and", exists) for place in (low, high))
        low_weight = is_low.apply("where", low_weight, 0)
        parts = [(is_low.apply("or", is_high), low_weight + is_high.apply("where", high_weight, 0))]
        if aligns_corners and number == times - 1:
            # The last result reads the last element twice, perhaps once with a weight of zero.
            parts = [(is_low, low_weight), (is_high, high_weight)]
        picked = _at(call, term, side.dim, result).to(FLOAT32)
        return [_weighted(picked, side.dim, *part) for part in parts]

    def stage(term: Term, side: Side) -> Term:
        times = side.whole_factor
        if times is None or times > MAX_LINEAR_FACTOR or side.length == 1:
            raise DeclinedError("a scattered sum, as the factor is not whole or is large")
        numbers = range(-times, 2 * times if aligns_corners else (3 * times + 1) // 2)
        return total(share for number in numbers for share in shares(term, side, times, number))

    sides = _linear_sides(call, call.shape, call.held(grad).shape, factors)
    return _in_stages(call, grad, sides, stage) + 0


def _sides(shape: Shape, new_shape: Shape, factors: Sequence[Any]) -> list[Side]:
    if not all(isinstance(factor, int | float | None) for factor in factors):
        raise DeclinedError("a factor that is not constant")
    given = {dim: factor for dim, factor in enumerate(factors, 2) if factor and factor > 0}
    return [Side(dim, shape[dim], new_shape[dim], given.get(dim)) for dim in range(2, len(shape))]


def _linear_sides(call: Call, shape: Shape, new_shape: Shape, factors: Any) -> list[Side]:
    if call.dtype.computed_in is not FLOAT32 or not call.dtype.is_floating:
        kind = DeclinedError if call.dtype is FLOAT64 else RefusedError
        raise kind(f"a linear interpolation in {call.dtype}")
    sides = _sides(shape, new_shape, factors)
    # Eager's kernels then differ in which neighbour's infinity they multiply by zero.
    if any(side.length == side.new_length for side in sides):
        raise DeclinedError("a linear interpolation that keeps the length of a dim")
    return sides


def _in_stages(
    call: Call, x: Node, sides: Sequence[Side], stage: Callable[[Term, Side], Term]
) -> Term:
    """An inner dim is the dearest to resize, so that is done while the image is smallest."""

    old_sizes = [*map(_compat.size_hint, call.builder.describe(x).shape)]

    def urgency(side: Side) -> tuple[bool, int]:
        grows = _compat.size_hint(call.result.shape[side.dim]) > old_sizes[side.dim]
        return grows, -side.dim if grows else side.dim

    # What is stored between stages is contiguous, so the dims are put in the result's order.
    # A few channels are better apart, unless whole rows are picked first.
    order, sides = list(range(len(old_sizes))), sorted(sides, key=urgency)
    has_rows = sides[0].dim != order[-1] or old_sizes[1] >= FEW_CHANNELS
    if _compat.size_hint(call.result.strides[1]) == 1 and has_rows:
        order.append(order.pop(1))
    term = stored(call, x).permute(order)
    for side in sides:
        term = stage(term, side._replace(dim=order.index(side.dim)))
    return term.permute([order.index(dim) for dim in range(len(order))])


def _at(call: Call, term: Term, dim: int, places: Term) -> Term:
    if is_vectorised_by_aten(call):
        raise DeclinedError("a channels-last image, for which ATen is faster here")
    return term.gather(dim, repeated_along(places.to(INT32), dim, term.shape))


def _along(row: Term, dim: int, shape: Shape) -> Term:
    return row.reshape(replaced((1,) * len(shape), dim, row.shape[0]))


def _weighted(term: Term, dim: int, is_reached: Term, weight: Term) -> Term:
    """Zero where it is not reached, though it may not be finite. One stored row holds both."""
    marked = _along(is_reached.apply("where", weight, -1), dim, term.shape)
    return marked.apply("ge", 0).apply("where", term * marked, 0)


def _counted(call: Call, count: Size) -> Term:
    if isinstance(count, int):
        return call.builder.range(0, count, 1)
    return call.builder.positions(count).to(FLOAT32)


def _last(call: Call, length: Size) -> Term:
    return call.builder.size_as(length - 1, FLOAT32)


def _centre(call: Call) -> float:
    """The point of a result's cell whose nearest element it takes."""
    return 0.5 if "exact" in str(call.node.target) else 0.0


def _scale(call: Call, side: Side) -> Term:
    if side.factor:
        return call.builder.constant(1 / side.factor, FLOAT32)
    old, new = (call.builder.size_as(size, FLOAT32) for size in (side.length, side.new_length))
    return old / new


def _neighbours(
    call: Call, side: Side, results: Term, aligns_corners: bool
) -> list[tuple[Term, Term]]:
    """The places of the two elements that each result is between, and their weights."""
    last = _last(call, side.length)
    if aligns_corners:
        steps = _last(call, side.new_length)
        point = results * steps.apply("gt", 0).apply("where", last / steps, 0)
    else:  # In float64 the product is exact, as it is when contracted with the subtraction.
        dtype = FLOAT64 if _contracts(call) else FLOAT32
        point = (results + 0.5).to(dtype) * _scale(call, side).to(dtype) - 0.5
        point = point.to(FLOAT32).apply("maximum", 0)
    low = point.apply("floor").apply("minimum", last)
    weight = (point - low).apply("minimum", 1)
    return [(low, 1 - weight), ((low + 1).apply("minimum", last), weight)]


def _contracts(call: Call) -> bool:
    return call.target.eager.always_contracts or probes.resizing_contracts(_is_generic(call))


def _is_generic(call: Call) -> bool:
    """Which of its two CPU kernels ATen would take. Some builds contract in only one of them."""
    _, channels, *sizes = map(_compat.size_hint, call.result.shape)
    if "backward" in str(call.node.target):
        return False
    if len(sizes) == 2 and channels == 3 and torch.get_num_threads() == 1:
        return False
    return len(sizes) != 2 or sum(sizes) > SMALL_RESULT


def _repeats(call: Call, side: Side) -> int | None:
    """How often nearest interpolation repeats each element, if that is all that it does."""
    times = side.whole_factor
    if times and times.bit_count() == 1:  # No step rounds.
        return times
    if isinstance(side.length, int) and isinstance(side.new_length, int):
        return _find_repeats(*side[1:], _centre(call), call.dtype is FLOAT64)
    if call.dtype is FLOAT64 or side.factor not in (None, times):
        raise DeclinedError("a dynamic size for which eager's kernels may differ")
    return None


@functools.lru_cache(256)
def _find_repeats(
    length: int, new_length: int, factor: float | None, centre: float, is_double: bool
) -> int | None:
    """Eager has several kernels for each device, whose arithmetic must agree on every place."""
    with _compat.without_tensor_modes():
        results = torch.arange(new_length, device="cpu")
        exact = 1 / factor if factor else length / new_length
        scales = [torch.tensor(exact, dtype=torch.float32, device="cpu").item()]
        if is_double:
            scales.append(exact)
        points = [(results.double() + centre) * scale for scale in scales]
        if centre:  # One of them goes by way of the corner of a cell.
            points.append((points[0] - 0.5).float().double() + 0.5)
        choices = [point.float().floor().long().clamp(0, length - 1) for point in points]
        repeated = results // max(new_length // length, 1)
        if new_length in (length, 2 * length):
            choices.append(repeated)
        if not all(torch.equal(choice, choices[0]) for choice in choices):
            raise DeclinedError("a size for which eager's kernels differ")
        is_repeated = new_length % length == 0 and torch.equal(choices[0], repeated)
        return new_length // length if is_repeated else None
