"""Finds a segment's backward, by running its ops once under autograd and recording what follows."""

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from .... import _compat
from ...._frontend.description import Description
from .. import nodes
from ..errors import UnreplayableError
from ..tape import Tape
from .generators import Generators
from .mutations import make_functional, remove_dead_nodes
from .segments import Segment

aten = torch.ops.aten

# Autograd keeps a number that is their second operand as a tensor, and so can be handed one.
_SCALING = (aten.mul.Tensor, aten.div.Tensor)
_SHIFTING = (aten.add.Tensor, aten.sub.Tensor, aten.rsub.Scalar)


class OpError(Exception):
    """An op of the forward failed for these values."""


@dataclass
class Joint:
    """Its output is the segment's outputs, then a gradient or None for each input."""

    graph: Graph
    inputs: list[Node]
    origins: dict[Node, Node]
    """The segment's own node, for each of the forward's."""
    tangents: list[Node] = field(default_factory=list)
    kept: set[Node] = field(default_factory=set)
    """The values whose memory eager's backward needs, so that nobody may write to it."""
    spoiled: set[Node] = field(default_factory=set)
    """The segment's own nodes that eager saves and then overwrites, so that its backward raises."""


def joint_graph(segment: Segment, values: Sequence[Any]) -> Joint:
    graph, copies = nodes.subgraph(segment.inputs, segment.nodes)
    joint = Joint(
        graph, [copies[node] for node in segment.inputs], {new: old for old, new in copies.items()}
    )
    saved: dict[Any, Node] = {}
    tape = Tape(graph, functools.partial(_find_saved, saved))
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        leaves = [
            value.detach().requires_grad_(node in segment.differentiable)
            if isinstance(value, torch.Tensor)
            else value
            for node, value in zip(segment.inputs, values, strict=True)
        ]
        with Generators(segment.nodes).rewound():
            results = _Forward(segment, joint, copies, saved).run(leaves)
        if joint.spoiled:
            return joint
        gradients = _record_backward(segment, joint, tape, leaves, results)
    graph.output([*map(copies.__getitem__, segment.outputs), *gradients])
    remove_dead_nodes(graph)
    if make_functional(graph, needs_gradients=False):
        raise UnreplayableError("its backward writes to what it is given")
    return joint


def _place(tensor: torch.Tensor) -> Any:
    layout = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
    return _compat.storage_identity(tensor), layout


def _find_saved(saved: dict[Any, Node], tensor: torch.Tensor) -> Node:
    """Autograd unpacks a saved tensor into a new one, on some devices with no op."""
    if (node := saved.get(_place(tensor))) is None:
        raise UnreplayableError("its backward uses a tensor that its forward does not")
    return node


class _Forward:
    def __init__(
        self, segment: Segment, joint: Joint, copies: dict[Node, Node], places: dict[Any, Node]
    ) -> None:
        self.segment, self.joint, self.copies, self.places = segment, joint, copies, places
        self.values: dict[Node, Any] = {}
        self.saved: list[torch.Tensor] = []

    def run(self, leaves: Sequence[Any]) -> list[torch.Tensor]:
        segment, values = self.segment, self.values
        values.update(zip(segment.inputs, leaves, strict=True))
        last_user = {operand: node for node in segment.nodes for operand in node.all_input_nodes}
        for node in segment.outputs:
            last_user.pop(node, None)
        with _compat.saving_through(self._pack):
            for node in segment.nodes:
                if "commit" not in node.meta:
                    self._run(node)
                for operand in node.all_input_nodes:
                    if last_user.get(operand) is node:
                        del values[operand]
        return [values[node] for node in segment.outputs if node in segment.differentiable]

    def _pack(self, tensor: torch.Tensor) -> torch.Tensor:
        self.saved.append(tensor.detach())
        return self.saved[-1]

    def _run(self, node: Node) -> None:
        values, is_differentiable = self.values, node in self.segment.differentiable
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        near = {operand: values[operand] for operand in node.all_input_nodes}
        for number in [n for n, value in near.items() if isinstance(value, int | float)]:
            if not is_differentiable:
                continue
            if node.target not in (*_SCALING, *_SHIFTING) or node.args[1] is not number:
                raise UnreplayableError("its backward would keep a number that varies")
            if node.target in _SCALING:
                near[number] = torch.scalar_tensor(near[number], dtype=torch.float64, device="cpu")
                args = (args[0], near[number])

        _compat.set_grad_enabled(is_differentiable)
        try:
            values[node] = result = nodes.under_autograd(node)(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError) as error:
            raise OpError from error
        if isinstance(result, torch.Tensor):
            near[node] = result
            self._check_layout(node, result)
        elif isinstance(result, list | tuple):
            parts = [part for part in nodes.parts_of(node) if part in self.copies]
            near.update({part: result[part.args[1]] for part in parts})  # type: ignore[index]
        while self.saved:
            self._note_saved(self.saved.pop(), node, near)

    def _check_layout(self, node: Node, result: torch.Tensor) -> None:
        recorded = node.meta["val"]
        if (recorded.shape, recorded.torch_dtype) == (result.shape, result.dtype):
            sizes = zip(recorded.shape, recorded.strides, result.stride(), strict=True)
            if all(size < 2 or then == now for size, then, now in sizes):
                return
        if node.target is not operator.getitem or node.users:
            raise UnreplayableError(f"{node.target} gives another layout under autograd")
        self.copies[node].meta["val"] = Description.of(result)  # BatchNorm's unused results

    def _note_saved(self, saved: torch.Tensor, saver: Node, near: dict[Node, Any]) -> None:
        place = _place(saved)
        tensors = [(node, x) for node, x in near.items() if isinstance(x, torch.Tensor)]
        for node, value in tensors:
            if _place(value) == place:
                self.places[place] = self.copies[node]
                self.joint.kept.add(nodes.root_of(self.copies[node]))
                if (
                    node.meta.get("overwritten_by") not in (None, saver)
                    and node.op != "placeholder"
                ):
                    self.joint.spoiled.add(node)
                return


class _BackwardWatcher(_compat.DispatchMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tape, kwargs = self.tape, kwargs or {}
        if op is aten.detach.default:  # Autograd unpacks a saved tensor so.
            tape.bind(result := op(*args), tape.node(args[0]))
            return result
        operands = tape.operands(op, args, kwargs)
        if op is aten.native_batch_norm_backward.default and args[7]:
            operands[0][3:5] = None, None  # It does not read the statistics, which have changed.
        result = _compat.run_whole(op, args, kwargs)
        if isinstance(result, bool | int | float) and torch.Tag.data_dependent_output in op.tags:
            raise UnreplayableError("its backward reads a tensor's value")
        tape.add(op, operands, args, kwargs, result)
        return result


def _record_backward(
    segment: Segment, joint: Joint, tape: Tape, leaves: list[Any], results: list[torch.Tensor]
) -> list[Node | None]:
    forward = set(joint.graph.nodes)
    tangents = [torch.zeros_like(result) for result in results]
    for tangent in tangents:
        joint.tangents.append(tape.placeholder(tangent))
        tape.bind(tangent, joint.tangents[-1])
    is_wanted = [node in segment.differentiable for node in segment.inputs]
    wanted = [leaf for leaf, flag in zip(leaves, is_wanted, strict=True) if flag]
    with _watched(tape):
        try:
            found = iter(_compat.gradients(results, wanted, tangents))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # Eager raises it too, if there is a backward.
            raise UnreplayableError(str(error)) from None
    gradients = [next(found) if flag else None for flag in is_wanted]
    if tape.constants:
        raise UnreplayableError("its backward makes a tensor of a list")
    for node in joint.graph.nodes:
        node.meta["is_backward"] = node not in forward
    return [None if gradient is None else tape.node(gradient) for gradient in gradients]


@contextlib.contextmanager
def _watched(tape: Tape) -> Iterator[None]:
    _compat.DISPATCH_MODES.push(_BackwardWatcher(tape))
    try:
        yield
    finally:
        _compat.DISPATCH_MODES.pop()
