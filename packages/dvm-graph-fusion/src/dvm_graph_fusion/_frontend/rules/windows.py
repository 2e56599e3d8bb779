"""Where the windows of a pooling op lie along one dim."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..._ir.errors import DeclinedError
from ..._ir.sizes import Shape, Size
from .stencils import Run, Tap, runs_along

Label = Callable[["Windows", int, int], int]
"""Gives a tap's label from the number of its window and its own number in that."""


class Windows(NamedTuple):
    length: Size
    """Of the image."""
    number: Size
    width: int
    step: int
    padding: int
    gap: int
    are_inside: bool
    """Whether they are all within the image, whatever its size."""

    @property
    def are_blocks(self) -> bool:
        """Whether they lie side by side."""
        return self.are_inside and self.step == self.width

    @property
    def most_overlaps(self) -> int:
        """How many of them can have one element in common."""
        return -(-self.width // (self.step // math.gcd(self.step, self.gap)))

    def place(self, window: int, element: int) -> int:
        return window * self.step - self.padding + element * self.gap

    def forward(self, label: Label) -> list[Run]:
        """The elements of the image that each window reads."""

        def taps(window: int) -> list[Tap]:
            found = [Tap(self.place(window, n), label(self, window, n)) for n in range(self.width)]
            if not self.are_inside:
                found = [tap for tap in found if 0 <= tap.place < _fixed(self.length)]
            if not found:
                raise DeclinedError("a window that is all padding")
            return found

        if self.are_inside:
            return [Run(self.number, self.step, [taps(0)])]
        return runs_along(_fixed(self.number), 1, self.step, self._border, taps)

    def backward(self, label: Label) -> list[Run]:
        """The windows that read each element of the image."""

        def taps(place: int) -> list[Tap]:
            found = []
            for element in reversed(range(self.width)):
                window, rest = divmod(place - self.place(0, element), self.step)
                if rest == 0 and 0 <= window < _fixed(self.number):
                    found.append(Tap(window, label(self, window, element)))
            return found

        return runs_along(_fixed(self.length), self.step, 1, 2 * self._border, taps)

    @property
    def _border(self) -> int:
        """No more windows than these are near enough to an end to be cut by it."""
        return (self.width * self.gap + self.padding) // self.step + 2


def windows_of(
    image: Shape,
    pooled: Shape,
    window: Sequence[Any],
    stride: Sequence[Any],
    padding: Sequence[Any],
    dilation: Sequence[Any],
    ceil_mode: bool,
) -> tuple[Windows, Windows]:
    """Down and across."""
    given = (window, stride or window, padding, dilation)
    if not all(type(number) is int for numbers in given for number in numbers):
        raise DeclinedError("a window that is not constant")

    def along(dim: int, side: int) -> Windows:
        width, step, pad, gap = (numbers[side] for numbers in given)
        return Windows(image[dim], pooled[dim], width, step, pad, gap, not (pad or ceil_mode))

    return along(-2, 0), along(-1, -1)


def _fixed(size: Size) -> int:
    if not isinstance(size, int):
        raise DeclinedError("a dynamic height or width")
    return size
