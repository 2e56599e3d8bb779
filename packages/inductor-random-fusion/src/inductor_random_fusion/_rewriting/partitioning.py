"""Keeps the split into forward and backward graphs from moving or repeating a draw."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

_PINNED = "random_fusion_pinned"


def in_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def untagged_backward_nodes(graph: Graph) -> set[Node]:
    """Tracing tags all of a joint graph's forward, but not a custom function's backward."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        tag = node.meta.get("partitioner_tag")
        if tag == "is_forward":
            return found
        if tag is None:
            found.add(node)
    return set()


def pin_to_phase(node: Node) -> None:
    """Run the node once, in the graph where eager runs it, even inside a checkpoint."""
    if in_backward(node):
        node.meta["partitioner_tag"] = "must_be_in_backward"
        return
    node.meta["partitioner_tag"] = "must_be_in_forward"
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    node.meta[_PINNED] = True


def prefer_recomputing(node: Node) -> None:
    """Have backward compute the node again, unless the user's checkpoint policy has a say."""
    if node.meta.get("partitioner_tag") == "is_forward" and first_tangent(node.graph):
        node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)


def first_tangent(graph: Graph) -> Node | None:
    """An input that only the backward graph has, for the draws made there to wait for."""
    for node in graph.find_nodes(op="placeholder"):
        if "tangents" in str(node.target) and isinstance(node.meta.get("val"), torch.Tensor):
            return node
    return None


def save_pinned_values(
    choose_saved_values: Callable[..., list[Node]], graph: Graph, *args: Any, **kwargs: Any
) -> list[Node]:
    """Under the lowest memory budgets the partitioner saves inputs alone, whatever is marked."""
    saved = choose_saved_values(graph, *args, **kwargs)
    pinned = [node for node in graph.nodes if node.meta.get(_PINNED)]
    if not pinned:
        return saved
    chosen = dict.fromkeys(saved)
    for node in pinned:  # What backward does not use is dropped again later.
        if isinstance(node.meta.get("val"), torch.Tensor):
            chosen[node] = None
        else:
            chosen.pop(node, None)
            parts = (user for user in node.users if user.target is operator.getitem)
            chosen |= dict.fromkeys(part for part in parts if part.meta.get("val") is not None)
    return list(chosen)
