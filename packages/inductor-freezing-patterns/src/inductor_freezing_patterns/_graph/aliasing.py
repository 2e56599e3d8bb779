"""Where a tensor's layout or identity can be seen from outside the graph."""

import operator
from collections.abc import Iterator

import torch
from torch.fx import Node

from .. import _compat
from .frozen_graph import value_of

aten = torch.ops.aten

READS_STORAGE = (aten.as_strided.default, aten.as_strided_scatter.default, aten.view.dtype)


def may_alias_input(node: Node) -> bool:
    """Whether the result can be the first input's memory, once Inductor has had its way."""
    return (
        node.target is operator.getitem
        or node.target is torch.ops.prims.inductor_force_stride_order.default
        or getattr(node.target, "is_view", False)
    )


def readers(node: Node) -> Iterator[Node]:
    """The users of the node and of its views."""
    for user in node.users:
        yield user
        if may_alias_input(user):
            yield from readers(user)


def is_exposed(node: Node) -> bool:
    """Whether the tensor or a view of it leaves the graph, or reaches code that we cannot see."""
    return any(
        not may_alias_input(reader) and _compat.library_of(reader.target) not in ("aten", "prims")
        for reader in readers(node)
        if not isinstance(value_of(reader), int | torch.SymInt)
    )


def weights_alone_behind(graph: torch.fx.Graph, weights: list[Node]) -> set[Node]:
    """The weights from which, with no input, an output or a data-dependent size is computed."""
    roots: dict[Node, frozenset[Node] | None] = {weight: frozenset([weight]) for weight in weights}
    for node in graph.nodes:
        if node.op == "placeholder":
            is_tensor = isinstance(value_of(node), torch.Tensor)
            roots.setdefault(node, None if is_tensor else frozenset())
            continue
        # Inductor reduces a whole-tensor copy to its source.
        inputs = [node.args[1]] if node.target is aten.copy.default else node.all_input_nodes
        found = [roots.get(source, frozenset()) for source in inputs]
        if not isinstance(value_of(node), torch.Tensor | list | tuple):
            roots[node] = frozenset()
        else:
            roots[node] = None if None in found else frozenset().union(*filter(None, found))
    sinks = [n for n in graph.nodes if n.op == "output" or n.meta.get("unbacked_bindings")]
    sources = (source for sink in sinks for source in sink.all_input_nodes)
    return {weight for source in sources for weight in roots[source] or ()}
