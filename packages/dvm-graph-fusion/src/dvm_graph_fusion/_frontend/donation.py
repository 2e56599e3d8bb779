"""Finds the arguments whose memory a region may overwrite."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from .description import Description
from .lowering import op_name
from .partition import Group

# Ops whose result is certainly memory that nothing else refers to.
_FRESH = frozenset(
    f"aten.{name}.default"
    for name in (
        "mm",
        "bmm",
        "addmm",
        "baddbmm",
        "convolution",
        "convolution_backward",
        "embedding",
    )
)
# Views whose schemas do not say so.
_UNDECLARED_VIEWS = ("aten._unsafe_view.", "aten.unsafe_split", "aten.unsafe_chunk.")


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
            elif self._is_view(item):
                self.root[item] = self._owner(item.all_input_nodes[0])
                self._use(item.all_input_nodes[1:], item)
            else:
                self._use(item.all_input_nodes, item)
                if op_name(item) == "aten.copy_.default":  # returns its target
                    self.root[item] = self._owner(item.all_input_nodes[0])
                source = item.all_input_nodes[0] if item.target is operator.getitem else item
                if op_name(source) in _FRESH:
                    self.fresh.add(item)
                if not _only_reads(item):
                    self.retained.update(map(self._owner, item.all_input_nodes))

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
        if not isinstance(copy, Node) or op_name(copy) != "aten.copy_.default":
            return None
        target, source = copy.args[:2]
        if source is not output or output in self.retained or target not in self.arguments[group]:
            return None
        assert isinstance(target, Node)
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

    def _is_view(self, node: Node) -> bool:
        if node.target is operator.getitem:
            return node.args[0] in self.root
        is_op = isinstance(node.target, torch._ops.OpOverload)
        return is_op and (node.target.is_view or op_name(node).startswith(_UNDECLARED_VIEWS))  # type: ignore[union-attr]


def _only_reads(node: Node) -> bool:
    """Whether a node is done with its operands when it returns. The output node is a last use."""
    if node.op == "output" or node.target is operator.getitem:
        return True
    if not isinstance(node.target, torch._ops.OpOverload) or node.target.namespace != "aten":
        return False
    return not node.target._schema.is_mutable or op_name(node) == "aten.copy_.default"
