"""Splits a joint graph in two: what the forward saves, and what the backward computes again."""

import itertools
import math
import operator
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from ...._frontend import effects
from ...._frontend.description import Description
from ...._frontend.rules import RULES, Role
from .. import nodes
from .backward import Joint
from .min_cut import cheapest_cut

# A result that is so much smaller than its operand is saved, as a norm's statistics are.
SHRINKING = 4
# What a byte costs to save: if it is stored anyway, if only for that, and if it must be copied.
STORED, UNSTORED, COPIED = 1, 2, 3
# To repeat these takes a pass of its own.
_COSTLY = (nodes.BATCH_NORM_TRAINING, torch.ops.aten.native_group_norm.default)


class Halves(NamedTuple):
    forward: Graph
    """Gives the outputs, then the values that only the backward needs."""
    backward: Graph
    """Takes what is saved, then the tangents."""
    saved: list[int]
    """Positions among the forward's inputs and then its results."""
    origins: list[Node]
    """The segment's node that each of those, and of the next, is the value of."""
    checked: list[int]
    """Likewise, what eager would save and we do not. A write to one must still be an error."""


def split(joint: Joint, output_count: int, is_visible: list[bool]) -> Halves:
    """``is_visible`` is for the inputs and then the outputs."""
    graph = joint.graph
    results: list[Node] = list(graph.output_node().args[0])  # type: ignore[arg-type]
    outputs, gradients = results[:output_count], results[output_count:]
    edges = [*joint.inputs, *outputs]
    visible = {node for node, flag in zip(edges, is_visible, strict=True) if flag}
    work = [node for node in graph.nodes if node.op == "call_function"]
    forward = [node for node in work if not node.meta["is_backward"]]
    backward = _needed([node for node in work if node.meta["is_backward"]], gradients)

    in_forward = {*joint.inputs, *forward}
    wanted = [operand for node in backward for operand in node.all_input_nodes] + gradients
    wanted = [node for node in dict.fromkeys(wanted) if node in in_forward]
    unsafe = visible - joint.kept
    cut = _choose(wanted, set(backward), {*edges, *_carried(forward)}, unsafe)
    saved = [node for node in (*joint.inputs, *forward) if node in cut]

    first, copies = nodes.subgraph(joint.inputs, forward)
    extra = [node for node in saved if node in unsafe or node not in edges]
    kept = [_clone(first, copies[node]) if node in unsafe else copies[node] for node in extra]
    _end_with(first, [*map(copies.__getitem__, outputs), *kept])
    position = {node: number for number, node in enumerate([*edges, *extra])}

    second, copies = nodes.subgraph(
        [*saved, *joint.tangents], _with_recomputed(backward, gradients, cut, in_forward)
    )
    second.output([gradient and copies[gradient] for gradient in gradients])
    watched = {node for node in visible & joint.kept - cut if "is_written" not in node.meta}
    checked = [node for node in dict.fromkeys(edges) if node in watched]
    # Any other node is a copy in another layout.
    origins = [
        joint.origins.get(node) or joint.origins[node.all_input_nodes[0]]
        for node in saved + checked
    ]
    places = [[position[node] for node in side] for side in (saved, checked)]
    return Halves(first, second, places[0], origins, places[1])


def _carried(forward: list[Node]) -> list[Node]:
    """Values that are read both before and after an op of PyTorch's, as a residual stream is."""
    is_whole = [nodes.viewed(node) is None and not _is_fusible(node) for node in forward]
    stage = dict(zip(forward, itertools.accumulate(is_whole), strict=True))
    return [
        node
        for node in forward
        if len({stage[user] for user in _readers(node) if user in stage}) > 1
    ]


def _choose(
    wanted: list[Node], backward: set[Node], stored: set[Node], unsafe: Collection[Node]
) -> set[Node]:
    """The user may write to an ``unsafe`` value, as eager does not save it, so it takes a copy."""
    costs: dict[Node, float] = {}
    sources, links, pending = set(), [], list(wanted)
    while pending:
        node = pending.pop()
        if node in costs:
            continue
        costs[node] = _cost(node, stored, unsafe)
        if node.op == "placeholder" or _must_be_saved(node, backward):
            sources.add(node)
        else:
            links += [(operand, node) for operand in node.all_input_nodes]
            pending += node.all_input_nodes
    return cheapest_cut(costs, links, sources, wanted)


def _cost(node: Node, stored: set[Node], unsafe: Collection[Node]) -> float:
    value = node.meta["val"]
    if isinstance(value, int | float):
        return 0
    if not isinstance(value, Description) or nodes.viewed(node) is not None:
        return math.inf
    size = value.elements * value.torch_dtype.itemsize + 1
    if node in unsafe:
        return COPIED * size if value.is_dense else math.inf
    if node.op == "placeholder":
        return 0
    readers = [user for user in _readers(node) if not user.meta.get("is_backward", True)]
    is_stored = node in stored or not all(map(_is_fusible, [node, *readers]))
    return size * (STORED if is_stored else UNSTORED)


def _must_be_saved(node: Node, backward: set[Node]) -> bool:
    value = node.meta["val"]
    if nodes.viewed(node) is not None or not isinstance(value, Description):
        return False
    producer = effects.producer(node)
    if not _is_fusible(node) or producer.target in _COSTLY:
        return True
    # Old optimizers write to a weight's `.data` before the backward, which autograd allows.
    if any(
        nodes.root_of(operand).meta.get("is_persistent") for operand in producer.all_input_nodes
    ):
        return True
    operands = [operand.meta["val"] for operand in producer.all_input_nodes]
    if any(
        isinstance(x, Description) and x.elements >= SHRINKING * value.elements for x in operands
    ):
        return True
    # To compute it again would store it again.
    return any(user in backward and not _is_fusible(user) for user in _readers(node))


def _is_fusible(node: Node) -> bool:
    rule = RULES.get(effects.op_name(effects.producer(node)))
    return rule is not None and rule.role in (Role.WORK, Role.CONSTANT)


def _readers(node: Node) -> list[Node]:
    """The ops that use it, itself or through views."""
    found = []
    for user in node.users:
        found += _readers(user) if nodes.viewed(user) is node else [user]
    return found


def _needed(members: list[Node], results: list[Node]) -> list[Node]:
    needed = set(results)
    for node in reversed(members):
        if node in needed or effects.writes(node.target):
            needed.update([node, *node.all_input_nodes])
    return [node for node in members if node in needed]


def _with_recomputed(
    backward: list[Node], gradients: list[Node], saved: set[Node], in_forward: set[Node]
) -> list[Node]:
    """Each value of the forward is computed again just before it is first needed."""
    order: dict[Node, None] = {}

    def add(operands: list[Node]) -> None:
        pending = [(operand, False) for operand in reversed(operands)]
        while pending:
            node, is_ready = pending.pop()
            if is_ready:
                order[node] = None
            elif node in in_forward and node not in saved and node not in order:
                pending += [(node, True), *((n, False) for n in reversed(node.all_input_nodes))]

    for node in backward:
        add(node.all_input_nodes)
        order[node] = None
    add(gradients)
    return list(order)


def _clone(graph: Graph, node: Node) -> Node:
    clone = nodes.add_node(graph, torch.ops.aten.clone.default, (node,))
    clone.meta = {"val": node.meta["val"], "offset": 0}
    return clone


def _end_with(graph: Graph, results: list[Node]) -> None:
    for node in [node for node in graph.nodes if "commit" in node.meta]:
        next(iter(reversed(graph.nodes))).append(node)
    graph.output(results)
    for node in reversed(graph.nodes):
        if node.target is operator.getitem and not node.users:
            graph.erase_node(node)
