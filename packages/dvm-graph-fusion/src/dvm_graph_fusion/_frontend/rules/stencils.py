"""Ops whose every result reads a few neighbouring elements, as sums or choices among slices.

The border changes which elements those are, so each dim is cut into runs, and the result is a cat.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from ... import _compat
from ..._ir.builder import Term
from ..._ir.errors import DeclinedError
from ..._ir.sizes import Size, replaced
from ..call import Call
from ..channels_last import is_channels_last

MAX_TAPS = 9
# Each may cost a kernel.
MAX_PIECES = 9


class Tap(NamedTuple):
    place: int
    """Of an element that a result reads, along one dim."""
    label: int
    """Whatever the op must know of it."""


class Run(NamedTuple):
    """Neighbouring results along one dim, which repeat one pattern."""

    periods: Size
    step: int
    """From the elements that one period reads to those of the next."""
    phases: list[list[Tap]]
    """What each result of the first period reads."""


class Read(NamedTuple):
    """One element for each period of a run of rows and a run of columns."""

    row: Run
    column: Run
    down: Tap
    across: Tap

    def of(self, image: Term) -> Term:
        row, column, rank = self.row, self.column, len(image.shape)
        image = image.narrow(rank - 2, self.down.place, row.periods, row.step)
        return image.narrow(rank - 1, self.across.place, column.periods, column.step)


def runs_along(
    length: int, period: int, step: int, border: int, taps: Callable[[int], list[Tap]]
) -> list[Run]:
    """Of ``length`` results. Only ``border`` periods at each end may differ from the rest."""

    def phases(number: int) -> list[list[Tap]]:
        return [taps(n) for n in range(number * period, min((number + 1) * period, length))]

    def pattern(number: int) -> list[list[tuple[int, int]]]:
        return [[(place - number * step, label) for place, label in p] for p in phases(number)]

    periods = -(-length // period)
    near_ends = {*range(min(border + 1, periods)), *range(max(periods - border, 0), periods)}
    starts = [next(group) for _, group in itertools.groupby(sorted(near_ends), pattern)]
    return [
        Run(end - start, step, phases(start))
        for start, end in itertools.pairwise([*starts, periods])
    ]


def stencil(
    rows: Sequence[Run], columns: Sequence[Run], combine: Callable[[list[Read]], Term]
) -> Term:
    """Over the last two dims. ``combine`` gives a result from what it reads, in row-major order."""
    most_taps = math.prod(
        max(len(p) for run in runs for p in run.phases) for runs in (rows, columns)
    )
    if most_taps > MAX_TAPS or len(rows) * len(columns) > MAX_PIECES:
        raise DeclinedError(f"a window of over {MAX_TAPS} elements, or wide padding")

    def piece(row: Run, column: Run) -> Term:
        def phase(downs: list[Tap], acrosses: list[Tap]) -> Term:
            term = combine(
                [Read(row, column, *taps) for taps in itertools.product(downs, acrosses)]
            )
            return term.expand((*term.shape[:-2], row.periods, column.periods))

        def line(downs: list[Tap]) -> Term:
            return _interleaved(column, -1, functools.partial(phase, downs))

        return _interleaved(row, -2, line)

    return _joined([_joined([piece(row, column) for column in columns], -1) for row in rows], -2)


def block_sums(term: Term, blocks: Mapping[int, tuple[Size, int]]) -> Term:
    """``blocks`` has, for some dims, how many blocks lie side by side and how long each is."""
    if math.prod(length for _, length in blocks.values()) <= MAX_TAPS:
        slices = [term]
        for dim, (count, length) in blocks.items():
            slices = [part.narrow(dim, n, count, length) for part in slices for n in range(length)]
        return total(slices)
    shape: list[Size] = []
    inner = []
    for dim, size in enumerate(term.shape):
        if dim in blocks:
            term = term.narrow(dim, 0, blocks[dim][0] * blocks[dim][1])
            inner.append(len(shape) + 1)
        shape += blocks.get(dim, (size,))
    sums = term.reshape(shape).reduce("sum", inner)
    return sums.reshape([size for dim, size in enumerate(shape) if dim not in inner])


def is_vectorised_by_aten(call: Call) -> bool:
    """Its CPU kernels for images are so only over four or more channels that lie side by side."""
    if not call.target.eager.vectorises_channels or not is_channels_last(call.result):
        return False
    return _compat.size_hint(call.result.shape[1]) >= 4


def total(terms: Iterable[Term]) -> Term:
    return functools.reduce(operator.add, terms)


def _joined(parts: Sequence[Term], dim: int) -> Term:
    return parts[0].builder.cat(parts, dim % len(parts[0].shape))


def _interleaved(run: Run, dim: int, phase: Callable[[list[Tap]], Term]) -> Term:
    """Phases that read the same elements are one term, which is repeated."""
    are_alike = all(taps == run.phases[0] for taps in run.phases)
    parts = [phase(taps) for taps in (run.phases[:1] if are_alike else run.phases)]
    shape, count = parts[0].shape, len(run.phases)
    if count == 1:
        return parts[0]
    dim %= len(shape)
    before, after = shape[: dim + 1], shape[dim + 1 :]
    stacked = _joined([part.reshape((*before, 1, *after)) for part in parts], dim + 1)
    return stacked.expand((*before, count, *after)).reshape(
        replaced(shape, dim, shape[dim] * count)
    )
