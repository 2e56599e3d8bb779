"""Pads a large product's rows with zeros to whole vectors, as for a vocabulary of 50,257 words.

Tensor cores are several times slower on rows that do not start at a multiple of 16 bytes. Regions
do the padding and the cutting, mostly as part of other work.
"""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, Node

from .._targets import target_for
from .description import Description, describe
from .effects import is_barrier, op_name
from .staggering import ALIGNMENT, stagger_if_it_pays

aten = torch.ops.aten

# Multiplications: the least that pay for further launches, and for each element that is copied.
SMALLEST_PRODUCT, COST_OF_A_COPY = 1 << 31, 256

_ADDED_OPS = ("aten.constant_pad_nd.default", "aten.slice.Tensor", "aten.clone.default")

Padded = dict[tuple[Node, tuple[int, ...]], Node]
"""The copies that have been made, by their source and their shape."""


def align_products(graph: Graph, denied: Collection[str]) -> None:
    if any(name in denied for name in _ADDED_OPS):
        return
    copies: Padded = {}
    for node in list(graph.nodes):
        if node.target in (aten.mm.default, aten.addmm.default) and op_name(node) not in denied:
            shapes = _aligned_shapes(node)
            if shapes and not _staggers(node, shapes):
                with graph.inserting_before(node):
                    _pad_product(node, shapes, copies)
        elif copies and is_barrier(node):
            copies.clear()


def _aligned_shapes(product: Node) -> list[tuple[int, ...]] | None:
    """Of its operands and then its result, if padding pays."""
    result = describe(product)
    if not isinstance(result, Description) or product.kwargs:
        return None
    if result.torch_dtype not in target_for(result.device).tensor_core_dtypes:
        return None
    operands: Any = product.args
    *bias, left, right = tensors = [describe(operand) for operand in operands]
    tensors.append(result)
    if any(x.problem or not all(type(n) is int for n in (*x.shape, *x.strides)) for x in tensors):
        return None
    (rows, inner), columns = left.shape, right.shape[1]
    if any(x.shape != (columns,) for x in bias) or min(rows, inner, columns) < ALIGNMENT:
        return None

    # Only the length of a row in memory matters.
    pads_inner = not _is_transposed(left) or _is_transposed(right)
    rows = _aligned(rows) if _is_transposed(left) else rows
    inner = _aligned(inner) if pads_inner else inner
    columns = _aligned(columns)
    shapes = [*[(columns,) for _ in bias], (rows, inner), (inner, columns), (rows, columns)]
    copied = sum(math.prod(new) for x, new in zip(tensors, shapes, strict=True) if x.shape != new)
    pays = rows * inner * columns >= max(SMALLEST_PRODUCT, COST_OF_A_COPY * copied)
    return shapes if copied and pays else None


def _staggers(product: Node, shapes: list[tuple[int, ...]]) -> bool:
    """Only a linear layer can, whose operands both have their terms side by side."""
    operands: Any = product.args
    *bias, left, right = map(describe, operands)  # cuBLAS adds a bias quickly only to dense rows.
    if bias or left.shape != shapes[0] or _is_transposed(left) or not _is_transposed(right):
        return False
    (rows, inner), columns = left.shape, right.shape[1]
    return stagger_if_it_pays(product, rows, inner, columns)


def _pad_product(product: Node, shapes: list[tuple[int, ...]], copies: Padded) -> None:
    old: Any = product.args
    operands = [_padded(x, shape, copies) for x, shape in zip(old, shapes[:-1], strict=True)]
    result = describe(product)
    if shapes[-1] == result.shape:
        product.args = tuple(operands)
        return
    whole = _contiguous(result, shapes[-1])
    part = _add(product.graph, product.target, operands, whole)
    for dim, size in enumerate(result.shape):
        if size != whole.shape[dim]:
            shape = (*result.shape[: dim + 1], *whole.shape[dim + 1 :])
            cut = whole._replace(shape=shape)
            part = _add(product.graph, aten.slice.Tensor, [part, dim, 0, size], cut)
    product.target, product.args = aten.clone.default, (part,)
    product.kwargs = {"memory_format": torch.contiguous_format}


def _padded(operand: Node, shape: tuple[int, ...], copies: Padded) -> Node:
    """In the same layout, so that both products of a backward share their gradient's copy."""
    value = describe(operand)
    if value.shape == shape:
        return operand
    if _is_transposed(value):
        return _transposed(_padded(_transposed(operand), shape[::-1], copies))
    if (operand, shape) not in copies:
        sizes = list(zip(value.shape, shape, strict=True))
        widths = [width for old, new in reversed(sizes) for width in (0, new - old)]
        copies[operand, shape] = _add(
            operand.graph,
            aten.constant_pad_nd.default,
            [operand, widths],
            _contiguous(value, shape),
        )
    return copies[operand, shape]


def _transposed(matrix: Node) -> Node:
    if matrix.target is aten.t.default:
        return matrix.all_input_nodes[0]
    value = describe(matrix)
    flipped = value._replace(shape=value.shape[::-1], strides=value.strides[::-1])
    return _add(matrix.graph, aten.t.default, [matrix], flipped)


def _add(graph: Graph, op: Any, args: list[Any], value: Description) -> Node:
    node = graph.call_function(op, tuple(args))
    node.meta["val"] = value
    return node


def _contiguous(like: Description, shape: tuple[int, ...]) -> Description:
    return like._replace(shape=shape, strides=(*shape[1:], 1))


def _is_transposed(value: Description) -> bool:
    return len(value.shape) == 2 and value.strides[0] == 1 and value.strides[1] != 1


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT
