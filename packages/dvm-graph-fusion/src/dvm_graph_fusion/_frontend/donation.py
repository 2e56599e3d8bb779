"""Finds the arguments whose memory a region may overwrite.

A graph's inputs are taken not to overlap one that it writes. Each way in checks that at every call.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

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
        target = self._copied_into(output, group)
        return self.arguments[group].index(target) if target in self.arguments[group] else None

    def may_work_in_place(self, node: Node) -> bool:
        """Whether an op that stays with PyTorch may write its result over its first operand."""
        first = node.all_input_nodes[0]
        operands: list[Node] = []
        map_arg((node.args, node.kwargs), operands.append)
        if operands.count(first) > 1 or not _have_one_layout(node, first, self.describe):
            return False
        is_dead = first in self.fresh and self._is_last_use(first, node, len(self.users[first]) - 1)
        return is_dead or self._copied_into(node, node) is first

    def _copied_into(self, result: Node, maker: Node | Group) -> Node | None:
        users = self.users.get(result, [])
        copy = users[-1] if users else None
        if not isinstance(copy, Node) or not (copied := effects.copy_operands(copy)):
            return None
        target, source = copied
        owner = self._owner(target)
        if source is not result or result in self.retained:
            return None
        return (
            target if self._is_last_use(owner, maker, self.users[owner].index(copy) - 1) else None
        )

    def _is_last_use(self, owner: Node, user: Node | Group, last: int) -> bool:
        """Whether it is the user at ``last``, and is given the memory only once."""
        users = self.users[owner]
        return users[last] is user and users.count(user) == 1 and owner not in self.retained

    def _owner(self, node: Node) -> Node:
        return self.root.get(node, node)

    def _use(self, nodes: Sequence[Node], user: Node | Group) -> None:
        for node in nodes:
            self.users.setdefault(self._owner(node), []).append(user)


def _have_one_layout(node: Node, other: Node, describe: Callable[[Node], Any]) -> bool:
    ours, theirs = describe(node), describe(other)
    if not (isinstance(ours, Description) and isinstance(theirs, Description)) or ours.problem:
        return False
    return repr(ours) == repr(theirs)  # To compare symbolic sizes would add a guard.
