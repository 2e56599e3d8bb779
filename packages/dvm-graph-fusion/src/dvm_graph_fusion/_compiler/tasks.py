"""What the scheduler asks of a kernel, and the ways in which that can fail."""

from typing import NamedTuple

from .._ir.sizes import Shape, Size
from .indexing import Form, Index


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
    after: int | None = None
    """For a patch, the last kernel that fills the buffer beforehand."""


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
