"""Writes a large product of odd width straight into eager's layout, at tensor cores' full speed.

Padding would hold such a result twice. But rows that are a whole number of vectors apart reach a
vector's boundary at the same column, so from there on they are an aligned matrix.
"""

import math

import torch
from torch import Tensor
from torch.fx import Node

from .effects import is_view

ALIGNMENT = 8
"""In 16-bit elements."""
# Each part reads all the weights and is a launch, so it needs so many rows and multiplications.
FEWEST_ROWS, SMALLEST_PART = 256, 1 << 34

_MARK = "is_staggered"


def stagger_if_it_pays(product: Node, rows: int, inner: int, columns: int) -> bool:
    """Its operands must have aligned rows of ``inner`` elements."""
    part_rows = rows // _period(columns)
    is_large = part_rows >= FEWEST_ROWS and part_rows * inner * columns >= SMALLEST_PART
    # A region that reads the result is faster on padded rows.
    if is_large and _is_only_returned(product):
        product.meta[_MARK] = True
    return is_staggered(product)


def is_staggered(node: Node) -> bool:
    return _MARK in node.meta


def staggered_product(left: Tensor, right: Tensor) -> Tensor:
    # In 16 bits, cuBLAS would split so narrow a product's sums, and round each part.
    ends = left.float() @ torch.cat([right[:, :ALIGNMENT], right[:, -ALIGNMENT:]], 1).float()
    columns = right.shape[1]
    result = left.new_empty(left.shape[0], columns)
    result[:, :ALIGNMENT], result[:, -ALIGNMENT:] = ends.chunk(2, 1)
    period = _period(columns)
    for first in range(period):
        start = -first * columns % ALIGNMENT
        rows = slice(first, None, period)
        aligned = slice(start, columns - (columns - start) % ALIGNMENT)
        torch.mm(left[rows], right[:, aligned], out=result[rows, aligned])
    return result


def _period(columns: int) -> int:
    return ALIGNMENT // math.gcd(columns, ALIGNMENT)


def _is_only_returned(node: Node) -> bool:
    users = node.users
    return all(user.op == "output" or (is_view(user) and _is_only_returned(user)) for user in users)
