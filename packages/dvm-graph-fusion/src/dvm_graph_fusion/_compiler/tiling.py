"""What a target's tiler is asked, and what it answers.

An answer depends on shapes and strides, never on the thread count or on addresses, so that the
same input is always summed in the same order.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from .assemble import Code, Style
from .geometry import Geometry


class Tiling(NamedTuple):
    style: Style
    lanes: int
    """The tile's width along the lane axis, in groups of ``style.elements``."""
    rows: int
    splits: int = 1
    """How many parts the reduction is cut into."""
    vector: int = 1
    """How many of a group's elements are neighbours in the tensor."""
    grain: int = 1
    """The fewest tiles that are worth a host thread."""


class Workload(NamedTuple):
    geometry: Geometry
    item_sizes: Sequence[int]
    single_pass: bool
    may_split: bool
    code: Callable[[Style], Code]


Tiler = Callable[[Workload], Tiling]


@runtime_checkable
class CrossingTiler(Protocol):
    """Of a machine that can sum rows and columns together."""

    def whole_rows(self, work: Workload) -> Tiling | None:
        """Column mode with all the lanes in one tile; or None, if that does not fit or pay."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def even_pieces(length: int, longest: int) -> int:
    """The size of the fewest equal pieces that cover a length."""
    return ceil_div(length, ceil_div(length, longest))
