"""Multiplies with oneDNN, a block at a time where a sum is long or an operand must be copied.

oneDNN reads a left operand only by rows, and a right one only if it is dense.
"""

import itertools
import math
from collections.abc import Callable

from torch import Tensor

from ... import _compat
from ..._ir import reference
from . import onednn

VECTOR = 16
MAX_SCRATCH = 1 << 21
"""The elements of a copy or a partial result that stay in the last cache."""


class Multiplier:
    """Computes a ``matmul`` value."""

    def __init__(self, contiguous_copy: Callable[[Tensor], Tensor]) -> None:
        self.contiguous_copy = contiguous_copy

    def __call__(self, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
        if not onednn.takes(left, right, bias):
            return reference.multiply(left, right, bias)
        bias = None if bias is None else bias.contiguous()
        if left.dim() == 2:
            return self._in_blocks(left, right, bias)
        result = left.new_empty(*left.shape[:-1], right.shape[-1])
        for matrix, one, other in zip(result, left, right, strict=True):
            matrix.copy_(self._in_blocks(one, other, bias))
        return result

    def _in_blocks(self, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
        rows, columns = left.shape[0], right.shape[1]
        height, width = _block(left, right)
        if (height, width) == (rows, columns):
            return self._in_pieces(left, right, bias)
        result = left.new_empty(rows, columns)
        for top, start in itertools.product(range(0, rows, height), range(0, columns, width)):
            down, across = slice(top, top + height), slice(start, start + width)
            part = None if bias is None else bias[across]
            result[down, across] = self._in_pieces(left[down], right[:, across], part)
        return result

    def _in_pieces(self, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
        if not onednn.is_summed_in_pieces(right):
            return self._at_once(left, right, bias)
        length = _even_part(left.shape[1], onednn.BLOCK)
        first, *rest = zip(left.split(length, 1), right.split(length), strict=True)
        total = self._at_once(*first, bias)
        for pair in rest:
            total.add_(self._at_once(*pair, None))
        return total

    def _at_once(self, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
        weight = right.t()
        if not (right.is_contiguous() or weight.is_contiguous()):
            weight = self.contiguous_copy(weight)
        left = left if left.is_contiguous() else self.contiguous_copy(left)
        return _compat.onednn_linear(left, weight, bias)


def _block(left: Tensor, right: Tensor) -> tuple[int, int]:
    """The height and width of the parts of the result, such that their copies are small."""
    (height, depth), width = left.shape, right.shape[1]
    is_long = onednn.is_summed_in_pieces(right)
    if is_long and not right.is_contiguous():
        width = _even_part(width, MAX_SCRATCH // onednn.BLOCK)
    scratch = max(onednn.BLOCK, width) if is_long else depth  # for each row
    if (is_long or not left.is_contiguous()) and height * scratch > MAX_SCRATCH:
        height = _even_part(height, max(onednn.BLOCK, MAX_SCRATCH // max(scratch, width)))
    return height, width


def _even_part(size: int, most: int) -> int:
    """The length of all parts but the last: whole vectors, and nearly equal."""
    if size <= most:
        return size
    length = math.ceil(size / math.ceil(size / most))
    return min(most, length + -length % VECTOR)
