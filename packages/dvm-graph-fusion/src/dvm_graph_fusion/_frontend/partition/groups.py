"""Where each node of a graph goes: into groups, or on with PyTorch."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from ..._targets import Target
from ..description import Description
from ..effects import is_barrier
from ..lowering import Support

# Scheduling a region takes more than linear time in its nodes.
MAX_GROUP = 256
# Moving a node further than this could keep large tensors alive for long.
NEAR = 96


@dataclass(eq=False)
class Group:
    position: int
    target: Target
    members: set[Node] = field(default_factory=set)
    outputs: list[Node] = field(default_factory=list)


class Partition:
    def __init__(
        self, nodes: list[Node], supports: Mapping[Node, Support], describe: Callable[[Node], Any]
    ) -> None:
        self.nodes, self.supports, self.describe = nodes, supports, describe
        self.position = {node: position for position, node in enumerate(nodes)}
        self.groups: list[Group] = []
        self.home: dict[Node, Group] = {}
        """The one group that does a node's work. A node that is repeated has none."""
        self.staying: set[Node] = set()
        self.floating: set[Node] = set()
        """Views that stay, and are placed just before their first user."""
        self.order: list[Node | Group] = []
        """The graph to be: the nodes that stay, and the groups."""
        self._barriers_before = [0]
        for node in nodes:
            is_in_the_way = node not in supports and is_barrier(node)
            self._barriers_before.append(self._barriers_before[-1] + is_in_the_way)

    def is_open_between(self, position: int, other: int) -> bool:
        return self._barriers_before[position] == self._barriers_before[other]

    def members(self, group: Group) -> list[Node]:
        return sorted(group.members, key=self.position.__getitem__)

    def inputs(self, group: Group) -> list[Node]:
        members = self.members(group)
        operands = [operand for node in members for operand in self.supports[node].operands]
        from_others = [operand for operand in operands if operand not in group.members]
        return list(dict.fromkeys(from_others + self.outside(members)))

    def outside(self, members: Iterable[Node]) -> list[Node]:
        return [operand for node in members for operand in self.supports[node].needed_before]

    def most_elements(self, nodes: Iterable[Node]) -> int:
        """Of the largest tensor among them."""
        values = [self.describe(node) for node in nodes]
        flat = [one for value in values for one in (value if isinstance(value, list) else [value])]
        return max((value.elements for value in flat if isinstance(value, Description)), default=0)

    def finish(self) -> None:
        """Works out each group's outputs, and the order."""
        inputs = {group: self.inputs(group) for group in self.groups}
        escaping = {operand for node in self.staying for operand in node.all_input_nodes}
        escaping.update(*inputs.values())
        for group in self.groups:
            members = self.members(group)
            group.outputs = [n for n in members if n in escaping and self.home.get(n) is group]

        groups, unplaced = {group.position: group for group in self.groups}, set(self.floating)
        for position, node in enumerate(self.nodes):
            if group_here := groups.get(position):
                self.order += [*self._take_views(inputs[group_here], unplaced), group_here]
            elif node in self.staying and node not in self.floating:
                self.order += [*self._take_views(node.all_input_nodes, unplaced), node]

    def _take_views(self, operands: Iterable[Node], unplaced: set[Node]) -> list[Node]:
        found, pending = [], list(operands)
        while pending:
            node = pending.pop()
            if node in unplaced:
                unplaced.remove(node)
                found.append(node)
                pending += node.all_input_nodes
        return sorted(found, key=self.position.__getitem__)
