"""Inductor turns the cumsum of a constant into ``arange * fill``, whatever the dtypes are."""

from typing import Any

import torch
from torch.fx import Graph, Node

from .._graph.frozen_graph import add_call, value_of
from .._ledger import LEDGER
from .._weights.recipes import real_tensors

aten = torch.ops.aten


def guard_cumsums(graph: Graph, options: None) -> None:
    node: Any
    for node in graph.find_nodes(op="call_function", target=aten.cumsum.default):
        full = node.args[0]
        if full.target is aten.full.default and not _is_a_ramp(node, full):
            node.update_arg(0, _disguised(full))
            LEDGER.declined("Inductor's cumsum pattern", "it would lose a dtype or a rounding")


def _is_a_ramp(cumsum: Node, full: Node) -> bool:
    fill, filled = full.args[1], value_of(full)
    if not isinstance(fill, int | float) or not filled.dim():
        return False
    if not filled.is_floating_point():
        is_exact = not isinstance(fill, float) and _stored_fill(full) == fill
        return is_exact and value_of(cumsum).dtype == torch.int64
    # Kernels multiply in float32 or better, so only a narrower dtype's rounding would be lost.
    is_exact = filled.itemsize >= 4 or _stored_fill(full) == fill
    return is_exact and value_of(cumsum).dtype == filled.dtype


def _stored_fill(full: Any) -> Any:
    if isinstance(full.args[1], Node):
        return full.args[1]
    with real_tensors():
        return torch.full((), full.args[1], dtype=value_of(full).dtype, device="cpu").item()


def _disguised(full: Any) -> Node:
    """The same constant, as a view that the pattern does not look through."""
    wider = add_call(full, aten.full.default, [1, *full.args[0]], _stored_fill(full), **full.kwargs)
    return add_call(full, aten.select.int, wider, 0, 0)
