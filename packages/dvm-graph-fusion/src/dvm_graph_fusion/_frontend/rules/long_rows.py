"""Cuts a row that is too long for a GPU's registers into pieces that are not.

Statistics that take several passes then read each piece once, and are joined afterwards.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch.fx import Node

from ..._ir.builder import Term
from ..call import Call

SHORTEST, BEST, LONGEST = 128, 4096, 8192
# So that every piece starts on a vector, if its row does.
VECTOR = 8


class Pieces(NamedTuple):
    term: Term
    """With one dim split in two, and the reduced dims last."""
    inner: list[int]
    """The last dims, which make up a piece."""
    outer: list[int]
    """The reduced dims before those."""


def in_pieces(call: Call, x: Node, term: Term, dims: Sequence[int]) -> Pieces | None:
    """``term`` is ``x``, or a reshape of it. None, if it is best left whole."""
    shape, longest_row = term.shape, call.target.longest_held_row
    sizes = {dim: size for dim in dims if type(size := shape[dim]) is int}
    if not longest_row or len(sizes) < len(dims) or len(shape) - 1 not in sizes:
        return None
    is_one_row = min(dims) + len(dims) == len(shape)
    if math.prod(sizes.values()) <= (longest_row if is_one_row else LONGEST // 2):
        return None
    if not call.builder.describe(x).is_contiguous:
        return None

    dim, length = len(shape) - 1, 1
    while dim - 1 in sizes and length * sizes[dim] < BEST:
        dim, length = dim - 1, length * sizes[dim]
    size = sizes[dim]
    parts = [n for n in range(-(-SHORTEST // length), LONGEST // length + 1) if size % n == 0]
    if not parts:
        return None
    part = min(parts, key=lambda n: (n * length % VECTOR > 0, abs(math.log(n * length / BEST))))
    split = term.reshape((*shape[:dim], size // part, part, *shape[dim + 1 :]))
    kept, inner = [n for n in range(dim) if n not in dims], list(range(dim + 1, len(shape) + 1))
    order = [*kept, *(n for n in dims if n <= dim), *inner]
    return Pieces(split.permute(order), inner, list(range(len(kept), dim + 1)))
