"""Groups supported nodes into regions, in near-linear time.

Every group has a position in the graph's order, and a node only ever moves to a position that is
after its operands and before its users. So no cycle can arise, and none is searched for. Nodes
that stay with PyTorch keep their order, and nothing moves across a mutation.

A backward sweep sinks each node into the group of its earliest user. A forward sweep then lifts
each group into an earlier one that it shares data with, or, if both are small, a launch.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from .._compiler.tiling import CUDA_SMALL_WORK
from .description import Description
from .lowering import Support, op_name
from .rules import Role

MAX_GROUP = 256
NEAR = 96
"""Moving a node further than this could keep large tensors alive for long."""
STACKING_DEVICES = ("cuda",)
"""Where a launch costs more than a small kernel."""

_REPEATED = (Role.VIEW, Role.CONSTANT, Role.WIDENING)


@dataclass(eq=False)
class Group:
    position: int
    device: torch.device
    members: set[Node] = field(default_factory=set)
    outputs: list[Node] = field(default_factory=list)


def is_barrier(node: Node) -> bool:
    """Whether a node may write to memory, or have another effect that order matters for."""
    if node.op in ("call_method", "call_module"):
        return True
    is_opaque = isinstance(node.target, torch._ops.HigherOrderOperator)
    is_opaque |= op_name(node).endswith("_batch_norm.default")  # its schema hides its writes
    return node.op == "call_function" and (is_opaque or node.is_impure(impure_random=False))


class Partition:
    """``order`` is the graph to be: the nodes that stay, and the groups."""

    def __init__(
        self, nodes: list[Node], supports: Mapping[Node, Support], describe: Callable[[Node], Any]
    ) -> None:
        self.nodes, self.supports, self.describe = nodes, supports, describe
        self.position = {node: position for position, node in enumerate(nodes)}
        self.epoch = [0]
        for node in nodes:
            self.epoch.append(self.epoch[-1] + (node not in supports and is_barrier(node)))
        self.groups: list[Group] = []
        self.home: dict[Node, Group] = {}
        self.staying: set[Node] = set()
        self.floating: set[Node] = set()
        """Views that stay, and are placed just before their first user."""
        self._group_users: dict[Node, set[Group]] = defaultdict(set)
        self._needed_at: dict[Node, float] = {}
        """The earliest position at which a node must exist as a tensor of its own."""

        for node in reversed(nodes):
            self._sink(node)
        self._lift()
        self._find_outputs()
        self.order = self._ordered()

    def inputs(self, group: Group) -> list[Node]:
        members = self.members(group)
        inner = [
            x for node in members for x in self.supports[node].operands if x not in group.members
        ]
        return list(dict.fromkeys(inner + self._outside(members)))

    def members(self, group: Group) -> list[Node]:
        return sorted(group.members, key=self.position.__getitem__)

    def _outside(self, members: Iterable[Node]) -> list[Node]:
        return [operand for node in members for operand in self.supports[node].outside]

    def _need(self, nodes: Iterable[Node], position: float) -> None:
        for node in nodes:
            self._needed_at[node] = min(self._needed_at.get(node, math.inf), position)

    def _stay(self, node: Node, position: float) -> None:
        self.staying.add(node)
        self._need(node.all_input_nodes, position)

    def _join(self, node: Node, group: Group) -> None:
        support = self.supports[node]
        group.members.add(node)
        self._need(support.outside, group.position - 0.5)
        for operand in support.operands:
            self._group_users[operand].add(group)

    def _sink(self, node: Node) -> None:
        position, support = self.position[node], self.supports.get(node)
        if support is None:
            return self._stay(node, position)
        users, needed_at = self._group_users[node], self._needed_at.get(node, math.inf)
        if node.target is operator.getitem and support.role != Role.VIEW:
            self._group_users[support.operands[0]] |= users
            return self._need(support.operands, needed_at)

        reachable = {group for group in users if self._can_reach(node, group)}
        needed_at = min([needed_at, *(group.position - 0.5 for group in users - reachable)])
        if support.role in _REPEATED and (support.role != Role.WIDENING or needed_at == math.inf):
            for group in reachable:
                self._join(node, group)
            if needed_at < math.inf:
                same_epoch = self.epoch[math.ceil(needed_at)] == self.epoch[position]
                if support.role == Role.VIEW and same_epoch:
                    self.floating.add(node)
                self._stay(node, needed_at if node in self.floating else position)
            return None

        first = min(reachable, key=lambda group: group.position, default=None)
        if first is None and needed_at == math.inf:
            return None  # Only its shape was used.
        if first is None or first.position >= needed_at or not self._may_sink(node, first):
            if support.role == Role.PRODUCT:
                return self._stay(node, position)
            first = Group(position, support.device)
            self.groups.append(first)
        self._join(node, first)
        self.home[node] = first
        for user in node.users:
            if user.target is operator.getitem:
                first.members.add(user)
                self.home[user] = first
        return None

    def _can_reach(self, node: Node, group: Group) -> bool:
        same_epoch = self.epoch[group.position] == self.epoch[self.position[node]]
        return same_epoch and group.device == self.supports[node].device

    def _may_sink(self, node: Node, group: Group) -> bool:
        if len(group.members) >= MAX_GROUP:
            return False
        if group.position - self.position[node] <= NEAR:
            return True
        read = (*self.supports[node].operands, *self.supports[node].outside)
        return self._elements(read) <= 4 * self._elements([node])

    def _elements(self, nodes: Iterable[Node]) -> int:
        """Of the largest tensor among them."""
        values = [self.describe(node) for node in nodes]
        flat = [one for value in values for one in (value if isinstance(value, list) else [value])]
        return max((value.elements for value in flat if isinstance(value, Description)), default=0)

    def _lift(self) -> None:
        last_reader: dict[Node, Group] = {}
        kept = []
        small: list[Group] = []
        for group in reversed(self.groups):
            inputs = self.inputs(group)
            largest = self._elements(inputs)
            large = [node for node in inputs if self._elements([node]) == largest]
            related = {self.home.get(node) for node in inputs} | set(map(last_reader.get, large))
            candidates = sorted(filter(None, related), key=lambda other: -other.position)
            is_small = group.device.type in STACKING_DEVICES
            is_small = is_small and self._elements([*inputs, *group.members]) <= CUDA_SMALL_WORK
            for earlier in candidates + small[-1:] * is_small:
                if self._may_lift(group, inputs, earlier):
                    earlier.members |= group.members
                    self.home.update(
                        (n, earlier) for n in group.members if self.home.get(n) is group
                    )
                    break
            else:
                kept.append(earlier := group)
                small += [group] * is_small
            last_reader.update((node, earlier) for node in large)
        self.groups = kept

    def _may_lift(self, group: Group, inputs: list[Node], earlier: Group) -> bool:
        outside = self._outside(group.members)
        return (
            group.device == earlier.device
            and self.epoch[group.position] == self.epoch[earlier.position]
            and group.position - earlier.position <= NEAR
            and len(group.members) + len(earlier.members) <= MAX_GROUP
            and all(
                self._exists_from(node) < earlier.position
                or (self.home.get(node) is earlier and node not in outside)
                for node in inputs
            )
        )

    def _exists_from(self, node: Node) -> int:
        latest, pending = 0, [node]
        while pending:
            node = pending.pop()
            if node in self.floating:
                pending += node.all_input_nodes
            else:
                latest = max(
                    latest, self.home[node].position if node in self.home else self.position[node]
                )
        return latest

    def _find_outputs(self) -> None:
        escaping = {operand for node in self.staying for operand in node.all_input_nodes}
        escaping.update(operand for group in self.groups for operand in self.inputs(group))
        for group in self.groups:
            members = self.members(group)
            group.outputs = [n for n in members if n in escaping and self.home.get(n) is group]

    def _ordered(self) -> list[Node | Group]:
        order: list[Node | Group] = []
        waiting = set(self.floating)

        def place_views(operands: Iterable[Node]) -> None:
            found, pending = [], list(operands)
            while pending:
                node = pending.pop()
                if node in waiting:
                    waiting.remove(node)
                    found.append(node)
                    pending += node.all_input_nodes
            order.extend(sorted(found, key=self.position.__getitem__))

        groups = {group.position: group for group in self.groups}
        for position, node in enumerate(self.nodes):
            if position in groups:
                place_views(self.inputs(groups[position]))
                order.append(groups[position])
            elif node in self.staying and node not in self.floating:
                place_views(node.all_input_nodes)
                order.append(node)
        return order
