"""Adds an embedding's gradient into that of a product with the same weights, row by row.

Autograd fills a second table with zeros, sums a few rows into it, and then adds the two tables.
"""

from collections.abc import Collection, Iterator

import torch
from torch.fx import Graph, Node

from .._targets import target_for
from .description import Description, describe
from .effects import is_barrier

aten = torch.ops.aten

SMALLEST_TABLE = 1 << 18
"""In elements. To find the rows costs more than a smaller one."""


def add_embedding_gradients_in_place(graph: Graph, denied: Collection[str]) -> None:
    if str(aten.add.Tensor) in denied:
        return
    for table in graph.find_nodes(op="call_function", target=aten.embedding_dense_backward.default):
        if len(table.users) != 1 or table.kwargs:
            continue
        (total,) = table.users
        if total.target is not aten.add.Tensor or total.kwargs or len(total.all_input_nodes) != 2:
            continue
        (other,) = (node for node in total.all_input_nodes if node is not table)
        if not _is_spare_product(other) or not _are_like_tables(table, other, total):
            continue
        # The new op reads the table's operands later, so nothing may write to them in between.
        if any(map(is_barrier, _between(table, total))):
            continue
        grad, indices, _, padding, by_frequency = table.args
        total.target, total.args = ADD_ROWS, (other, grad, indices, padding, by_frequency)
        graph.erase_node(table)


def _between(first: Node, last: Node) -> Iterator[Node]:
    while (first := first.next) is not last:
        yield first


def _is_spare_product(node: Node) -> bool:
    """Whether it is a product's result, or a transpose of that, which nothing else can see."""
    while node.target is aten.t.default and len(node.users) == 1:
        node = node.all_input_nodes[0]
    return node.target in (aten.mm.default, ADD_ROWS) and len(node.users) == 1


def _are_like_tables(*nodes: Node) -> bool:
    table, *others = map(describe, nodes)
    if not isinstance(table, Description) or table.problem:
        return False
    is_wanted = target_for(table.device).adds_rows_in_place and table.elements >= SMALLEST_TABLE
    # To compare symbolic sizes would add a guard.
    return is_wanted and all(repr(other) == repr(table) for other in others)


def _add_rows(
    table: torch.Tensor, grad: torch.Tensor, indices: torch.Tensor, padding: int, by_frequency: bool
) -> torch.Tensor:
    """Each row is summed before it is added, so it has eager's bits."""
    rows, places = indices.unique(return_inverse=True)
    sums = aten.embedding_dense_backward(grad, places, len(rows), -1, by_frequency)
    return table.index_add_(0, rows, sums.masked_fill_((rows == padding)[:, None], 0))


_library = torch.library.Library("dvm", "FRAGMENT")
_library.define(
    "add_embedding_rows_(Tensor(a!) self, Tensor grad_output, Tensor indices, SymInt padding_idx,"
    " bool scale_grad_by_freq) -> Tensor(a!)"
)
_library.impl("add_embedding_rows_", _add_rows, "CompositeExplicitAutograd")

ADD_ROWS = torch.ops.dvm.add_embedding_rows_.default
