"""Max pooling, as maxima of strided slices. ATen's also writes indices of eight bytes each."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from torch.fx import Node

from ..._ir.builder import Term
from ..._ir.errors import DeclinedError
from ..call import Call
from .operands import RefusedError, Takes
from .registry import Role, rule

MAX_WINDOW = 9
MAX_SPANS = 3


class Span(NamedTuple):
    """Neighbouring windows along one dim, which the border cuts in the same way."""

    windows: int
    starts: list[int]
    """The positions that the first of them reads."""


@rule("max_pool2d_with_indices.default", role=Role.STENCIL, takes=Takes.NUMBERS)
def max_pool(
    call: Call,
    x: Node,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> tuple[Term, None]:
    if not (call.dtype.is_floating or call.target.eager.pools_integers):
        raise RefusedError("an operand that is not a float")
    if call.results[1] is not None:
        raise DeclinedError("its indices are used")
    image = call.builder.tensor_argument(x)
    pairs = [(given[0], given[-1]) for given in (window, stride or window, padding, dilation)]
    pairs = [image.shape[-2:], call.shape[-2:], *pairs]  # type: ignore[list-item]
    if not all(type(number) is int for pair in pairs for number in pair):
        raise DeclinedError("a dynamic height or width")
    rows, columns = (_spans(*numbers) for numbers in zip(*pairs, strict=True))
    if window[0] * window[-1] > MAX_WINDOW or max(len(rows), len(columns)) > MAX_SPANS:
        raise DeclinedError(f"a window of over {MAX_WINDOW} elements, or wide padding")
    down, across, steps = len(image.shape) - 2, len(image.shape) - 1, pairs[3]

    def maximum(row: Span, column: Span) -> Term:
        slices = [
            image.narrow(down, top, row.windows, steps[0])
            .narrow(across, left, column.windows, steps[1])
            .to(call.dtype.computed_in)
            for top, left in itertools.product(row.starts, column.starts)
        ]
        return functools.reduce(lambda a, b: a.apply("maximum", b), slices)

    bands = [call.builder.cat([maximum(row, c) for c in columns], across) for row in rows]
    return call.builder.cat(bands, down), None


def _spans(length: int, count: int, window: int, step: int, padding: int, gap: int) -> list[Span]:
    def inside(number: int) -> list[int]:
        offsets = range(-padding, window * gap - padding, gap)
        return [offset for offset in offsets if 0 <= number * step + offset < length]

    spans = []
    for offsets, group in itertools.groupby(range(count), inside):
        if not offsets:
            raise DeclinedError("a window that is all padding")
        numbers = list(group)
        spans.append(Span(len(numbers), [numbers[0] * step + offset for offset in offsets]))
    return spans
