"""The first sweep, from the graph's end: each node sinks into the group of its earliest user."""

import math
import operator
from collections import defaultdict
from collections.abc import Iterable

from torch.fx import Node

from ..rules import Role
from .groups import MAX_GROUP, NEAR, Group, Partition

# A node that moves far keeps its operands alive, and not its result. They may be so much larger.
MAX_GROWTH = 4

_NEVER = math.inf


def sink_nodes(partition: Partition) -> None:
    sweep = _Sweep(partition)
    for node in reversed(partition.nodes):
        sweep.place(node)
    partition.groups.reverse()


class _Sweep:
    def __init__(self, partition: Partition) -> None:
        self.partition = partition
        self.readers: dict[Node, set[Group]] = defaultdict(set)
        """The groups that could compute a node themselves."""
        self.needed_at: dict[Node, float] = defaultdict(lambda: _NEVER)
        """The earliest position at which a node must exist as a tensor of its own."""

    def place(self, node: Node) -> None:
        support = self.partition.supports.get(node)
        if support is None:
            self._stay(node, self.partition.position[node])
            return
        if node.target is operator.getitem and support.role != Role.VIEW:
            # One result of several goes wherever its producer does.
            self.readers[support.operands[0]] |= self.readers[node]
            self._need(support.operands, self.needed_at[node])
            return

        reachable = {group for group in self.readers[node] if self._can_reach(node, group)}
        for group in self.readers[node] - reachable:
            self._need_before([node], group)
        # A widening cast that is stored anyway is ordinary work.
        is_free_cast = support.role == Role.WIDENING and self.needed_at[node] == _NEVER
        if support.role in (Role.VIEW, Role.CONSTANT) or is_free_cast:
            self._repeat(node, reachable)
        elif reachable or self.needed_at[node] < _NEVER:
            self._place_work(node, reachable)
        elif support.may_fail:  # Only its shape is used, but eager would raise its error.
            self._stay(node, self.partition.position[node])

    def _repeat(self, node: Node, readers: set[Group]) -> None:
        """In each group that reads it; and in the graph, if others need it too."""
        partition, needed_at = self.partition, self.needed_at[node]
        for group in readers:
            self._join(node, group)
        if needed_at == _NEVER:
            return
        position, is_view = partition.position[node], partition.supports[node].role == Role.VIEW
        if is_view and partition.is_open_between(position, math.ceil(needed_at)):
            partition.floating.add(node)
            self._stay(node, needed_at)
        else:
            self._stay(node, position)

    def _place_work(self, node: Node, readers: set[Group]) -> None:
        partition = self.partition
        position, support = partition.position[node], partition.supports[node]
        group = min(readers, key=lambda reader: reader.position, default=None)
        if group is None or not self._may_sink(node, group):
            if support.role == Role.PRODUCT:  # Alone, it is just a call of BLAS.
                self._stay(node, position)
                return
            group = Group(position, support.target)
            partition.groups.append(group)
        self._join(node, group)
        for member in (node, *(user for user in node.users if user.target is operator.getitem)):
            group.members.add(member)
            partition.home[member] = group

    def _can_reach(self, node: Node, group: Group) -> bool:
        is_open = self.partition.is_open_between(self.partition.position[node], group.position)
        return is_open and group.target is self.partition.supports[node].target

    def _may_sink(self, node: Node, group: Group) -> bool:
        partition = self.partition
        if group.position >= self.needed_at[node] or len(group.members) >= MAX_GROUP:
            return False
        if group.position - partition.position[node] <= NEAR:
            return True
        read = (*partition.supports[node].operands, *partition.supports[node].outside)
        return partition.most_elements(read) <= MAX_GROWTH * partition.most_elements([node])

    def _join(self, node: Node, group: Group) -> None:
        support = self.partition.supports[node]
        group.members.add(node)
        self._need_before(support.needed_before, group)
        for operand in support.operands:
            self.readers[operand].add(group)

    def _stay(self, node: Node, position: float) -> None:
        self.partition.staying.add(node)
        self._need(node.all_input_nodes, position)

    def _need_before(self, nodes: Iterable[Node], group: Group) -> None:
        """Half a step earlier, so that they cannot sink into the group itself."""
        self._need(nodes, group.position - 0.5)

    def _need(self, nodes: Iterable[Node], position: float) -> None:
        for node in nodes:
            self.needed_at[node] = min(self.needed_at[node], position)
