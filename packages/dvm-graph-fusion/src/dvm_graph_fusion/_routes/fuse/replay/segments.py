"""Cuts a recorded graph into the pieces that a replay runs one after the other.

- A value that Python read is checked first, before any effect.
- Each run of ops on which the same results depend is one node of autograd's graph. So a backward
  from any result reaches just the tensors, hooks and results that eager's would.
- Views that are returned, and writes that autograd must see, stay PyTorch's own ops.
"""

import itertools
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from ...._frontend import effects
from ...._frontend.rules import RULES
from .. import nodes
from ..errors import UnreplayableError
from .mutations import make_functional, remove_dead_nodes, touches, written_memories

aten = torch.ops.aten

_PLAIN = -1


@dataclass(eq=False)
class Segment:
    nodes: list[Node]
    is_plain: bool
    """PyTorch runs its ops one by one, with autograd."""
    inputs: list[Node] = field(default_factory=list)
    outputs: list[Node] = field(default_factory=list)
    differentiable: set[Node] = field(default_factory=set)
    """Of its inputs and nodes, those through which a gradient can flow."""
    visible: set[Node] = field(default_factory=set)
    """Of its inputs and outputs, those that the user may write to before the backward."""

    @property
    def read(self) -> Any:
        """The node whose value is checked once the segment has run."""
        return self.nodes[-1] if self.nodes and "read" in self.nodes[-1].meta else None


class Cut:
    def __init__(self, graph: Graph) -> None:
        _remove_certain_reads(graph)
        remove_dead_nodes(graph)
        self.needs_gradients = any(map(_is_differentiable, graph.nodes))
        finals = make_functional(graph, self.needs_gradients)
        self.mutated = written_memories(graph)
        self.inputs = graph.find_nodes(op="placeholder")
        self.outputs: list[Node] = list(graph.output_node().args[0])  # type: ignore[arg-type]
        self.work = [node for node in graph.nodes if node.op == "call_function"]
        self.direct = {
            n.meta["memory"] for n in self.inputs if n.meta.get("memory") in self.mutated
        }
        """The memory of the inputs that ATen's own ops write to."""
        self.written = {*finals, *(n for n in self.inputs if n.meta.get("memory") in self.direct)}
        self.may_fail = any(map(nodes.may_fail, self.work))

        self.owners = self._owners()
        self.plain = self._plain()
        self.segments = self._runs(self._reads_first())
        self.checked = max((n for n, one in enumerate(self.segments, 1) if one.read), default=0)
        """So many segments run before the last value is checked."""
        self._commit(graph, finals)
        self._connect()

    def _owners(self) -> dict[Node, int]:
        """For each node that a gradient can reach, a bit for each place where one can come from."""
        self.unseen = self._unseen_by_autograd()
        owners: dict[Node, int] = {}
        if not self.needs_gradients:
            return owners
        bits, outputs = (1 << number for number in itertools.count()), set(self.outputs)
        for node in reversed(self.work):
            is_kept_plain = touches(node, self.unseen)
            if not (is_kept_plain or _is_differentiable(node)):
                continue
            owned = next(bits) if node in outputs or is_kept_plain else 0
            for user in node.users:
                owned |= owners.get(user, 0)
            if owned:
                owners[node] = owned
        return owners

    def _unseen_by_autograd(self) -> set[int]:
        """Memory whose history only PyTorch's own ops can keep."""
        if not self.needs_gradients:
            return set()
        made_without = [
            n for n in self.work if n.meta.get("requires_grad") and not n.meta["grad_mode"]
        ]
        return {*self.mutated, *(node.meta["memory"] for node in made_without)}

    def _plain(self) -> set[Node]:
        plain = {node for node in self.work if touches(node, self.unseen) or "read" in node.meta}
        # Such a kernel makes what its backward needs only if it finds grad mode on.
        plain.update(node for node in self.owners if "_rnn" in effects.op_name(node))
        plain.update(part for node in list(plain) for part in nodes.parts_of(node))
        # A gradient must pass through a returned view itself, which may get a hook.
        for node in self.outputs:
            if node in self.owners and nodes.viewed(node) is not None and len(node.users) > 1:
                plain.add(node)
        return plain

    def _is_free(self, node: Node) -> bool:
        """A view, which each segment that uses it makes for itself."""
        return node not in self.plain and nodes.viewed(node) is not None

    def _reads_first(self) -> list[Node]:
        order: dict[Node, None] = {}
        for position, read in enumerate(self.work):
            if "read" not in read.meta:
                continue
            memories: set[Any] = set()
            needed, cone = {read}, []
            for node in reversed(self.work[: position + 1]):
                if node not in order and (node in needed or touches(node, memories)):
                    self._check_has_no_effect(node)
                    cone.append(node)
                    needed.update(node.all_input_nodes)
                    near = (node, *node.all_input_nodes)
                    memories.update(self.mutated.keys() & {n.meta.get("memory") for n in near})
            for node in reversed(cone):
                order.update(dict.fromkeys([node, *nodes.parts_of(node)]))
        return [*order, *(node for node in self.work if node not in order)]

    def _check_has_no_effect(self, node: Node) -> None:
        if nodes.is_random(node):
            raise UnreplayableError("Python reads a value that depends on a random draw")
        if any(target.meta["memory"] in self.direct for target in effects.written_operands(node)):
            raise UnreplayableError("Python reads a value that depends on a write to an input")

    def _runs(self, order: list[Node]) -> list[Segment]:
        segments: list[Segment] = []
        current = 0
        for node in itertools.filterfalse(self._is_free, order):
            key = _PLAIN if node in self.plain else self.owners.get(node, 0)
            if node.target is operator.getitem and key != _PLAIN:
                key = current  # A result stays with the op that gives it.
            joins = key == current or (_PLAIN not in (key, current) and 0 in (key, current))
            if not (segments and joins) or segments[-1].read is not None:
                segments.append(Segment([], is_plain=key == _PLAIN))
                current = key
            segments[-1].nodes.append(node)
            current = current or key
        return segments

    def _commit(self, graph: Graph, finals: dict[Node, Node]) -> None:
        """The inputs are written last, so that a call which fails can be run again eagerly."""
        if not finals:
            return
        last = self.segments[-1]
        if self.may_fail or last.is_plain:
            self.segments.append(last := Segment([], is_plain=False))
        groups: dict[Any, list[Node]] = {}
        for target in finals:
            key = (target.meta["val"].torch_dtype, target.meta["val"].device)
            groups.setdefault(key if self.may_fail else target, []).append(target)
        with graph.inserting_before(graph.output_node()):
            for targets in groups.values():
                values = [finals[target] for target in targets]
                if self.may_fail:
                    copy = nodes.add_node(graph, aten._foreach_copy_.default, (targets, values))
                else:  # A region can write straight into its target.
                    copy = nodes.add_node(graph, aten.copy_.default, (*targets, *values))
                    copy.meta["val"] = targets[0].meta["val"]
                copy.meta.update(commit=True, grad_mode=False)
                last.nodes.append(copy)

    def _connect(self) -> None:
        views = [node for node in self.outputs if self._is_free(node)]
        self.segments += [Segment(views, is_plain=True)] if views else []
        visible = {node.meta.get("memory") for node in (*self.inputs, *self.outputs)} - {None}
        wanted, wanted_with_gradients = {*self.outputs, *self._unused_failing()}, set(self.outputs)
        for segment in reversed(self.segments):
            own = set(segment.nodes)
            segment.outputs = [node for node in segment.nodes if node in wanted]
            wanted -= own
            segment.nodes = self._with_views(segment.nodes)
            inside = set(segment.nodes)
            operands = (operand for node in segment.nodes for operand in node.all_input_nodes)
            segment.inputs = list(dict.fromkeys(n for n in operands if n not in inside))
            ends = segment.nodes if segment.is_plain else wanted_with_gradients & own
            segment.differentiable = self._flowing(segment, [n for n in ends if n in self.owners])
            edges = (*segment.inputs, *segment.outputs)
            segment.visible = {node for node in edges if node.meta.get("memory") in visible}
            wanted.update(segment.inputs)
            wanted_with_gradients.update(segment.differentiable.intersection(segment.inputs))

    def _unused_failing(self) -> Iterator[Node]:
        """A region would leave these out, and with them eager's error."""
        used = set(self.outputs)
        for node in reversed(self.work):
            has_rule = effects.op_name(effects.producer(node)) in RULES
            if node not in used and has_rule and nodes.may_fail(node):
                yield (nodes.parts_of(node) or [node])[0]
            elif node not in used and (has_rule or node.target is operator.getitem):
                continue
            used.update(node.all_input_nodes)

    def _with_views(self, members: Iterable[Node]) -> list[Node]:
        found: dict[Node, None] = {}

        def add(node: Node) -> None:
            for operand in node.all_input_nodes:
                if operand not in found and self._is_free(operand):
                    add(operand)
            found[node] = None

        for member in members:
            add(member)
        return list(found)

    def _flowing(self, segment: Segment, ends: list[Node]) -> set[Node]:
        flowing = set(ends)
        for node in reversed(segment.nodes):
            if node in flowing:
                flowing.update(filter(_takes_gradient, node.all_input_nodes))
        return flowing


def _remove_certain_reads(graph: Graph) -> None:
    """Models with LayerDrop ask if a draw is below its rate, which is mostly zero."""
    for test in graph.find_nodes(op="call_function", target=aten.lt.Scalar):
        drawn, rate = test.all_input_nodes[0], test.args[1]
        is_a_draw = drawn.target is aten.rand.default and len(drawn.users) == 1
        is_only_read = all("read" in user.meta and len(user.args) == 1 for user in test.users)
        if is_a_draw and is_only_read and isinstance(rate, int | float) and rate <= 0:
            for read in list(test.users):
                graph.erase_node(read)


def _takes_gradient(node: Node) -> bool:
    return (
        bool(node.meta.get("requires_grad"))
        if node.op == "placeholder"
        else _is_differentiable(node)
    )


def _is_differentiable(node: Node) -> bool:
    if node.op != "call_function" or not node.meta["grad_mode"]:
        return False
    return any(one.meta.get("requires_grad") for one in (node, *nodes.parts_of(node)))
