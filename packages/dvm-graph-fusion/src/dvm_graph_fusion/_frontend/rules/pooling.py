"""Pooling, as maxima and sums of strided slices."""

import functools
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from ..._ir.builder import EXACT_FLOAT_INTEGERS, Term
from ..._ir.dtypes import FLOAT32, INT64
from ..._ir.errors import DeclinedError
from ..._ir.sizes import Shape
from ..call import Call
from ..channels_last import is_channels_last
from ..own_ops import MAX_POOL_BACKWARD, MAX_POOL_WITH_OFFSETS
from .operands import RefusedError, Takes
from .registry import Role, rule
from .stencils import MAX_TAPS, Read, block_sums, is_vectorised_by_aten, stencil, total
from .windows import Label, Windows, windows_of

# The backward of max pooling reads two elements for each window, which one kernel must hold.
MAX_OVERLAPS = 6


@rule("max_pool2d_with_indices.default", role=Role.STENCIL, takes=Takes.NUMBERS)
def max_pool(
    call: Call,
    x: Node,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> tuple[Term, Term | None]:
    image = call.builder.tensor_argument(x)
    down, across = windows_of(image.shape, call.shape, window, stride, padding, dilation, ceil_mode)
    if call.results[1] is None:
        return _maxima(call, image, down, across, (0, 0))
    if call.target.eager.misplaces_empty_maxima and is_channels_last(call.result):
        raise DeclinedError("a channels-last image, for whose indices eager's kernels differ")
    height, width = image.shape[-2:]
    if (
        type(height) is not int
        or type(width) is not int
        or height * width > EXACT_FLOAT_INTEGERS // 4
    ):
        raise DeclinedError("indices into an image that is dynamic or very large")
    # An index is that of its window's corner, plus an offset. Floats hold them all.
    maxima, offsets = _maxima(call, image, down, across, (down.gap * width, across.gap))
    assert offsets is not None
    tops = call.builder.range(-down.padding * width, down.number, down.step * width)
    lefts = call.builder.range(-across.padding, across.number, across.step)
    return maxima, (offsets + tops.reshape((down.number, 1)) + lefts).to(INT64)


@rule(
    *(str(MAX_POOL_WITH_OFFSETS), "prims._low_memory_max_pool_with_offsets.default"),
    role=Role.STENCIL,
    takes=Takes.NUMBERS,
)
def max_pool_with_offsets(call: Call, x: Node, window: Any, *rest: Any) -> tuple[Term, Term | None]:
    """An offset counts the elements of its window, row by row."""
    if len(window) > 2:
        raise DeclinedError("a window of three dims")
    image = call.builder.tensor_argument(x)
    down, across = windows_of(image.shape, call.shape, window, *rest)
    maxima, offsets = _maxima(call, image, down, across, (across.width, 1))
    wanted = call.results[1]
    return maxima, offsets.to(wanted.dtype) if offsets and wanted else None


@rule(str(MAX_POOL_BACKWARD), role=Role.STENCIL)
def max_pool_backward(
    call: Call, grad: Node, offsets: Node, size: Any, layout: bool, *arguments: Any
) -> Term:
    if not call.dtype.is_floating or not call.dtype_of(offsets).is_integer:
        raise RefusedError("a gradient that is not a float, or offsets that are not integers")
    pooled, chosen = map(call.builder.tensor_argument, (grad, offsets))
    down, across = windows_of(call.shape, pooled.shape, *arguments)
    if down.most_overlaps * across.most_overlaps > MAX_OVERLAPS:
        raise DeclinedError("a window that overlaps many others")
    pooled, chosen = pooled.to(call.dtype.computed_in), chosen.to(FLOAT32)

    def share(read: Read) -> Term:
        offset = read.down.label * across.width + read.across.label
        return read.of(chosen).apply("eq", offset).apply("where", read.of(pooled), 0)

    def gradient(reads: list[Read]) -> Term:
        return total([_zeros(call), *map(share, reads)])

    return stencil(down.backward(_element), across.backward(_element), gradient)


@rule("avg_pool2d.default", role=Role.STENCIL, takes=Takes.FLOATS)
def average_pool(
    call: Call,
    x: Node,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Term:
    image = call.builder.tensor_argument(x).to(call.dtype.computed_in)
    down, across = windows_of(image.shape, call.shape, window, stride, padding, (1,), ceil_mode)
    _check_mean(down, across, divisor)
    if down.are_blocks and across.are_blocks:
        rank = len(image.shape)
        blocks = {rank - 2: (down.number, down.width), rank - 1: (across.number, across.width)}
        return (block_sums(image, blocks) + 0) / (divisor or down.width * across.width)

    def mean(reads: list[Read]) -> Term:
        count = divisor or reads[0].down.label * reads[0].across.label
        return total([_zeros(call), *(read.of(image) for read in reads)]) / count

    label = _extent(counts_padding, divisor)
    return stencil(down.forward(label), across.forward(label), mean)


@rule("avg_pool2d_backward.default", role=Role.STENCIL, takes=Takes.ONE_FLOAT)
def average_pool_backward(
    call: Call,
    grad: Node,
    x: Node | None,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Term:
    pooled = call.builder.tensor_argument(grad).to(call.dtype.computed_in)
    down, across = windows_of(call.shape, pooled.shape, window, stride, padding, (1,), ceil_mode)
    _check_mean(down, across, divisor)

    def share(read: Read) -> Term:
        """A product is cheap enough to repeat for each element of the window."""
        return read.of(pooled) * (1 / (divisor or read.down.label * read.across.label))

    def gradient(reads: list[Read]) -> Term:
        return total([_zeros(call), *map(share, reads)])

    label = _extent(counts_padding, divisor)
    return stencil(down.backward(label), across.backward(label), gradient)


@rule("_adaptive_avg_pool2d.default", role=Role.STENCIL, takes=Takes.FLOATS)
def adaptive_pool(call: Call, x: Node, size: Any) -> Term:
    return average_pool(call, x, *_regular_windows(call.held(x).shape, call.shape))


@rule("_adaptive_avg_pool2d_backward.default", role=Role.STENCIL, takes=Takes.ONE_FLOAT)
def adaptive_pool_backward(call: Call, grad: Node, x: Node) -> Term:
    windows = _regular_windows(call.shape, call.held(grad).shape)
    return average_pool_backward(call, grad, x, *windows)


def _maxima(
    call: Call, image: Term, down: Windows, across: Windows, weights: tuple[int, int]
) -> tuple[Term, Term | None]:
    """Also where each is, if that is used: its row and its column in the window, so weighted."""
    if not (image.dtype.is_floating or call.target.eager.pools_integers):
        raise RefusedError("an operand that is not a float")
    _check_size(down, across)
    overlaps = down.most_overlaps * across.most_overlaps > 1
    if call.results[1] is not None and overlaps and is_vectorised_by_aten(call):
        raise DeclinedError("a window that overlaps the next, for which ATen is faster here")
    image = image.to(image.dtype.computed_in)
    rows, columns = down.forward(_element), across.forward(_element)

    def largest(reads: list[Read]) -> Term:
        return functools.reduce(lambda a, b: a.apply("maximum", b), [r.of(image) for r in reads])

    def offset(read: Read) -> Term:
        number = read.down.label * weights[0] + read.across.label * weights[1]
        return call.builder.constant(number, FLOAT32, (*image.shape[:-2], 1, 1))

    def choose(reads: list[Read]) -> tuple[Term, Term]:
        """The first of equal values, and the last NaN."""
        best, place = reads[0].of(image), offset(reads[0])
        for read in reads[1:]:
            value = read.of(image)
            wins = value.apply("gt", best)
            if image.dtype.is_floating:
                wins = wins.apply("or", value.apply("ne", value))
            best, place = wins.apply("where", value, best), wins.apply("where", offset(read), place)
        return best, place

    if call.results[1] is None:
        return stencil(rows, columns, largest), None
    return (
        stencil(rows, columns, lambda reads: choose(reads)[0]),
        stencil(rows, columns, lambda reads: choose(reads)[1]),
    )


def _check_mean(down: Windows, across: Windows, divisor: int | None) -> None:
    if divisor == 0:
        raise RefusedError("a divisor of zero")
    sums_whole_rows = down.are_blocks and across.are_blocks and across.number == 1
    if not sums_whole_rows:
        _check_size(down, across)


def _check_size(down: Windows, across: Windows) -> None:
    """ATen is faster for a large window."""
    if down.width * across.width > MAX_TAPS:
        raise DeclinedError(f"a window of over {MAX_TAPS} elements, or wide padding")


def _element(windows: Windows, window: int, element: int) -> int:
    return element


def _extent(counts_padding: bool, divisor: int | None) -> Label:
    """Labels a tap with the number of elements along its dim that its window divides by."""

    def label(windows: Windows, window: int, element: int) -> int:
        if windows.are_inside or divisor or not isinstance(windows.length, int):
            return windows.width
        margin, start = windows.padding if counts_padding else 0, windows.place(window, 0)
        return min(start + windows.width, windows.length + margin) - max(start, -margin)

    return label


def _zeros(call: Call) -> Term:
    """Eager's sums start from these, so none is a negative zero."""
    return call.builder.constant(0, call.dtype.computed_in, (*call.shape[:-2], 1, 1))


def _regular_windows(image: Shape, pooled: Shape) -> tuple[list[int], list[int]]:
    """The widths and the steps of adaptive windows, if they are all alike."""
    widths, steps = [], []
    for length, number in zip(image[-2:], pooled[-2:], strict=True):
        if not (isinstance(length, int) and isinstance(number, int)):
            raise DeclinedError("a dynamic height or width")
        step, rest = divmod(length, number)
        if rest > 1 or step == 0:
            raise DeclinedError("adaptive windows that are not regular")
        widths.append(step + rest)
        steps.append(step)
    return widths, steps
