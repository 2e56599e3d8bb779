"""What the scheduler asks of a kernel, and the ways in which that can fail."""

from collections.abc import Mapping
from typing import NamedTuple

from .._ir.sizes import Shape, Size, exact_quotient, replaced
from .addressing import Form, Index, axes_of, substitute

MOST_FOLDED = 2


class Home(NamedTuple):
    """Where a value is in memory."""

    buffer: int
    strides: Shape | None
    """None for an argument, whose strides are known only at run time."""


class Task(NamedTuple):
    """Store ``value[forms]`` at ``place`` in a buffer, for each point of a loop nest.

    For a reduction, the loop nest and the forms are those of its operand. For a scatter, they are
    those of its source, which is then the value.
    """

    value: int
    sizes: Shape
    forms: Index
    buffer: int
    place: Form
    reduces: bool = False
    scatter: "Scatter | None" = None
    others: tuple[Index, ...] = ()
    """Further elements of a reduction's operand, which each point also takes in."""
    after: int | None = None
    """For a patch, the last kernel that fills the buffer beforehand."""

    def substituted(self, forms: Mapping[int, Form], sizes: Shape) -> "Task":
        *index, place = substitute((*self.forms, self.place), forms)
        others = tuple(substitute(other, forms) for other in self.others)
        return self._replace(sizes=sizes, forms=tuple(index), place=place, others=others)

    def may_cut(self, axis: int) -> bool:
        """A scatter's rows are written in order."""
        if self.scatter:
            return axis not in axes_of([self.forms[self.scatter.dim]])
        return not self.reduces

    def piece(self, axis: int, start: Size, size: Size) -> "Task":
        return self.substituted({axis: Form(((axis, 1),), start)}, replaced(self.sizes, axis, size))

    def cut(self, axis: int, at: Size) -> list["Task"]:
        return [self.piece(axis, 0, at), self.piece(axis, at, self.sizes[axis] - at)]

    def folded(self, axis: int, length: Size) -> "Task | None":
        """A reduction whose points each take one element from every stretch of this length.

        So it can read a cat, such as the halves of packed bytes.
        """
        count = exact_quotient(self.sizes[axis], length)
        if not self.reduces or axis in axes_of([self.place]) or not isinstance(count, int):
            return None
        pieces = [
            self.piece(axis, number * length, length)
            for number in range(min(count, MOST_FOLDED + 1))
        ]
        _, *others = [index for piece in pieces for index in (piece.forms, *piece.others)]
        reduced = set(range(len(self.sizes))) - axes_of([self.place])
        if len(others) >= MOST_FOLDED or all(pieces[0].sizes[n] == 1 for n in reduced):
            return None
        return pieces[0]._replace(others=tuple(others))


class Scatter(NamedTuple):
    places: int
    """The value that is its index."""
    dim: int
    size: Size
    stride: Size


class DoesNotFitError(Exception):
    """The task cannot join this kernel."""


class NeedsBufferError(Exception):
    """``value`` cannot be computed inline, and must be stored first."""

    def __init__(self, value: int, cut: tuple[int, Size] | None = None) -> None:
        self.value = value
        self.cut = cut
        """An axis and a position: cutting the loop nest there would do instead."""
