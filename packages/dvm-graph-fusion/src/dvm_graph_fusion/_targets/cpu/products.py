"""Multiplies with oneDNN, which reads a right operand where it is, but a left one only by rows."""

from collections.abc import Callable

import torch
from torch import Tensor

from ... import _compat
from ..._ir import reference
from . import onednn

BLOCK = 1024
"""The least rows of a band, and the least terms of a piece of a sum."""
MAX_SCRATCH = 1 << 21
"""The elements that stay in the last cache."""
CALLS_IN_A_PIECE = 16
"""A piece has this many times the work that pays for a call."""


class Multiplier:
    """Computes a ``matmul`` value."""

    def __init__(self, contiguous_copy: Callable[[Tensor], Tensor]) -> None:
        self.contiguous_copy = contiguous_copy

    def __call__(self, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
        if not onednn.takes(left, right, bias):
            return reference.multiply(left, right, bias)
        bias = None if bias is None else bias.contiguous()
        if left.dim() == 2:
            return self._product(left, right, bias)
        result = left.new_empty(*left.shape[:-1], right.shape[-1])
        for matrix, one, other in zip(result, left, right, strict=True):
            matrix.copy_(self._product(one, other, bias))
        return result

    def _product(self, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
        (rows, depth), columns = left.shape, right.shape[1]
        needs_copy = not left.is_contiguous()
        height = max(BLOCK, MAX_SCRATCH // max(depth, columns))
        if needs_copy and rows >= 2 * height and rows * depth > MAX_SCRATCH:
            return self._by_bands(left, right, bias, height)
        # A long sum is cut up if its partial results are small, or spare a larger copy.
        has_pieces = rows * columns <= MAX_SCRATCH or (needs_copy and depth > 2 * columns)
        if depth > BLOCK and has_pieces and right.is_contiguous():
            work = CALLS_IN_A_PIECE * onednn.least_work(torch.get_num_threads())
            length = BLOCK * max(1, work // (rows * BLOCK * columns))
            if depth > length:
                return self._by_pieces(left, right, bias, length)
        left = self.contiguous_copy(left) if needs_copy else left
        return _compat.onednn_linear(left, right.t(), bias)

    def _by_bands(self, left: Tensor, right: Tensor, bias: Tensor | None, height: int) -> Tensor:
        result = left.new_empty(left.shape[0], right.shape[1])
        count = left.shape[0] // height
        for band, rows in zip(result.chunk(count), left.chunk(count), strict=True):
            band.copy_(self._product(rows, right, bias))
        return result

    def _by_pieces(self, left: Tensor, right: Tensor, bias: Tensor | None, length: int) -> Tensor:
        first, *rest = zip(left.split(length, 1), right.split(length), strict=True)
        total = self._product(*first, bias)
        for pair in rest:
            total.add_(self._product(*pair, None))
        return total
