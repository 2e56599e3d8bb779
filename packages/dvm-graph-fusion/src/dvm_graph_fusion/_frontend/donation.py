"""Finds the arguments whose memory a region may overwrite.

A graph's inputs are taken not to overlap one that it writes. Each way in checks that at every call.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import Node

from . import effects
from .description import Description
from .partition import Group


class Donations:
    def __init__(
        self,
        order: Sequence[Node | Group],
        arguments: Mapping[Group, Sequence[Node]],
        describe: Callable[[Node], Any],
    ) -> None:
        self.arguments, self.describe = arguments, describe
        self.root: dict[Node, Node] = {}
        """For a view, the node that owns its memory."""
        self.fresh: set[Node] = set()
        self.users: dict[Node, list[Node | Group]] = {}
        """For each owner, the users of its memory in order, apart from views."""
        self.retained: set[Node] = set()
        """Owners that were given to code which may keep a reference."""
        for item in order:
            if isinstance(item, Group):
                self.fresh.update(item.outputs)
                self._use(arguments[item], item)
            else:
                self._add_node(item)

    def _add_node(self, node: Node) -> None:
        if effects.is_view(node):
            self.root[node] = self._owner(node.all_input_nodes[0])
            self._use(node.all_input_nodes[1:], node)
            return
        self._use(node.all_input_nodes, node)
        if effects.gives_fresh_memory(node):
            self.fresh.add(node)
        elif copied := effects.copy_operands(node):  # It returns its target.
            self.root[node] = self._owner(copied[0])
        else:
            self.retained.update(map(self._owner, effects.shared_operands(node)))

    def donated(self, group: Group) -> tuple[int, ...]:
        """The positions of the arguments that are dead after the group."""
        return tuple(
            position
            for position, node in enumerate(self.arguments[group])
            if (owner := self._owner(node)) in self.fresh
            and self._is_last_use(owner, group, len(self.users[owner]) - 1)
            and isinstance(self.describe(node), Description)
            and self.describe(node).elements == self.describe(owner).elements
        )

    def target(self, group: Group, output: Node) -> int | None:
        """The argument that ``output`` is copied into, if nothing reads its old value later."""
        users = self.users.get(output, [])
        copy = users[-1] if users else None
        if not isinstance(copy, Node) or not (copied := effects.copy_operands(copy)):
            return None
        target, source = copied
        if source is not output or output in self.retained or target not in self.arguments[group]:
            return None
        owner = self._owner(target)
        if not self._is_last_use(owner, group, self.users[owner].index(copy) - 1):
            return None
        return self.arguments[group].index(target)

    def _is_last_use(self, owner: Node, group: Group, last: int) -> bool:
        """Whether the group is the user at ``last``, and is given the memory only once."""
        users = self.users[owner]
        return users[last] is group and users.count(group) == 1 and owner not in self.retained

    def _owner(self, node: Node) -> Node:
        return self.root.get(node, node)

    def _use(self, nodes: Sequence[Node], user: Node | Group) -> None:
        for node in nodes:
            self.users.setdefault(self._owner(node), []).append(user)
