"""Removes casts that change nothing."""

from typing import Any

from torch.fx import Node

from .._graph.affine import CASTS, holds_every_value_of, is_float_cast
from .._graph.aliasing import is_exposed, may_alias_input
from .._graph.frozen_graph import FrozenGraph, value_of
from .._ledger import DeclinedError


def remove_casts(frozen: FrozenGraph) -> int:
    """A cast to the same dtype, or to a wider one and back. Return how many went."""
    count = 0
    for node in list(frozen.graph.nodes):
        if node.target not in CASTS or set(node.kwargs) - {"dtype"} or node in frozen.recipes:
            continue
        path = _path_to_equal_value(node)
        if not path:
            continue
        with frozen.attempt("remove_casts", node):
            frozen.options.check("remove_casts")
            source = path[-1]
            if str(value_of(source).stride()) != str(value_of(node).stride()):  # adds no guard
                raise DeclinedError("the cast also changes the layout")
            is_private = source.op == "call_function" and not may_alias_input(source)
            if is_exposed(node) and not (is_private and all(len(n.users) == 1 for n in path)):
                raise DeclinedError("the cast is the copy that keeps an output apart")
            frozen.replace(node, source)
            count += 1
    return count


def _path_to_equal_value(cast: Any) -> list[Node]:
    """The nodes from the cast's input back to one that already has its value, if any."""
    dtype, source = value_of(cast).dtype, cast.args[0]
    if value_of(source).dtype == dtype:
        return [source]
    if is_float_cast(source) and holds_every_value_of(value_of(source).dtype, dtype):
        original = source.args[0]
        if value_of(original).dtype == dtype:
            return [source, original]
    return []
