"""Makes in-place ops functional, where nothing could see the difference."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, Node

from .... import _compat
from ...._frontend import effects
from ...._frontend.description import Description
from ...._frontend.rules import RULES, Role
from ...._frontend.rules.activations import mean_slope
from ...._ir.errors import DeclinedError
from .. import nodes

aten = torch.ops.aten

# They are not tagged as pointwise in every version.
_ELEMENTWISE = (
    *("hardswish", "hardsigmoid", "hardtanh", "leaky_relu", "elu", "celu", "mish", "gelu"),
    "threshold",
)
_DRAWS = ("bernoulli_", "normal_", "uniform_", "exponential_")
# In place, the first four save their result instead of their operand. The rest have no derivative.
_OWN_DERIVATIVE = ("elu_", "celu_", "selu_", "leaky_relu_", "acosh_", "asinh_", "atanh_")
_GIVE_BOOLS = ("eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_xor")


def remove_dead_nodes(graph: Graph) -> None:
    """Autograd detaches each result that it saves, which would pass for an alias."""
    for node in reversed(graph.nodes):
        is_idle = nodes.viewed(node) is not None or effects.op_name(node).startswith("aten.empty")
        if is_idle and not node.users:
            graph.erase_node(node)


def written_memories(graph: Graph) -> dict[int, list[Node]]:
    """The ops that write to each."""
    found = defaultdict(list)
    for node in graph.nodes:
        for operand in effects.written_operands(node) if "commit" not in node.meta else ():
            found[operand.meta["memory"]].append(node)
    return found


def make_functional(graph: Graph, needs_gradients: bool) -> dict[Node, Node]:
    """Returns the last value of each input that was written, which the caller must copy into it.

    A value that an op has replaced is marked ``overwritten_by`` that op.
    """
    _drop_unused_noise(graph)
    writers = written_memories(graph)
    if not writers:
        return {}
    aliases = defaultdict(list)
    for node in graph.nodes:
        if node.meta.get("memory") in writers:
            aliases[node.meta["memory"]].append(node)
    position = {node: number for number, node in enumerate(graph.nodes)}
    convertible = {
        memory
        for memory, writes in writers.items()
        if _is_convertible(aliases[memory], writes, position, needs_gradients)
    }
    inputs = {memory for memory in writers if aliases[memory][0].op == "placeholder"}
    if needs_gradients:
        convertible -= {memory for memory in inputs if _reaches_gradients(aliases[memory][0])}
    if not inputs <= convertible:  # If an op fails, what came before it must have been written.
        convertible -= inputs

    finals = {}
    for memory, writes in writers.items():
        if memory in convertible:
            if memory in inputs:
                first = aliases[memory][0]
                first.meta["is_written"] = True
                first.meta["is_unversioned"] = all("is_unversioned" in w.meta for w in writes)
                finals[first] = writes[-1]
            _convert(aliases[memory], writes)
    _use_targets_for_results(graph)
    remove_dead_nodes(graph)
    return finals


def _drop_unused_noise(graph: Graph) -> None:
    """Outside training ``rrelu`` draws and writes nothing, whatever its schema says."""
    for node in graph.find_nodes(op="call_function", target=aten.rrelu_with_noise.default):
        x, noise, *options = node.args
        with contextlib.suppress(DeclinedError):
            node.args = (x, mean_slope(*options, **node.kwargs))
            node.target, node.kwargs = aten.leaky_relu.default, {}
            if not noise.users and effects.op_name(noise).startswith("aten.empty"):
                graph.erase_node(noise)


def _is_convertible(
    aliases: list[Node], writes: list[Node], position: dict[Node, int], needs_gradients: bool
) -> bool:
    is_input, last_use, owner = aliases[0].op == "placeholder", -1, aliases[0]
    if needs_gradients and _hides_from_autograd(aliases):
        return False
    for node in aliases:
        is_returned = any(user.op == "output" for user in node.users)
        if "as_strided" in effects.op_name(node) or (is_input and is_returned):
            return False
        if node in writes:
            target, *others = node.all_input_nodes
            if last_use > position[node] or functional_form(node) is None:
                return False
            if (is_input and target is not owner) or not set(others).isdisjoint(aliases):
                return False
            owner = node
        last_use = max([last_use, *map(position.__getitem__, node.users)])
    return all(write in aliases for write in writes)


def _hides_from_autograd(aliases: list[Node]) -> bool:
    """Whether it is written, or may be, where autograd does not see that."""
    if any(node.target is nodes.data_of for node in aliases):
        return True
    flags = [node.meta.get("requires_grad", False) for node in aliases]
    if not any(flags):
        return False
    is_detached = any(node.target is aten.detach.default for node in aliases)
    return is_detached or not all(node.meta.get("grad_mode", False) for node in aliases)


def _reaches_gradients(start: Node) -> bool:
    """A backward could need the value from before the write. BatchNorm's needs no statistics."""
    pending, seen = [start], {start}
    while pending:
        node = pending.pop()
        if node.meta.get("requires_grad"):
            return True
        for user in node.users:
            followers = [user]
            if user.target is nodes.BATCH_NORM_TRAINING and node not in user.args[:3]:
                followers = [part for part in nodes.parts_of(user) if part.args[1] in (3, 4)]
            pending += [follower for follower in followers if follower not in seen]
            seen.update(followers)
    return False


def _convert(aliases: list[Node], writes: list[Node]) -> None:
    earlier: list[Node] = []
    memory, start = aliases[0].meta["memory"], 0
    for node in aliases:
        if node in writes:
            for replaced in earlier:
                replaced.meta["overwritten_by"] = node
            earlier, memory, start = [], nodes.new_memory(), node.meta["offset"]
            op: Any = node.target
            target = functional_form(node)
            if target is nodes.draw:
                node.args = (op, *node.meta["val"][:4], *node.args[1:])
            elif _compat.base_name(op) in _OWN_DERIVATIVE:
                node.meta["in_place"] = op
            node.target = target
            del node.meta["same"]
        node.meta["memory"] = memory
        node.meta["offset"] -= start
        earlier.append(node)


def functional_form(node: Node) -> Any:
    """The out-of-place op, if it surely gives the same dtype and strides."""
    op: Any = node.target
    result: Any = node.meta.get("val")
    if node.meta.get("same") is not node.args[0] or not result.is_dense or result.is_empty:
        return None
    operands = [operand.meta["val"] for operand in node.all_input_nodes[1:]]
    if _compat.base_name(op) in _DRAWS:
        return None if operands or node.kwargs else nodes.draw
    name = _compat.base_name(op).removesuffix("_")
    functional = _out_of_place(op)
    if functional is None or name in ("copy", "fill"):
        return functional
    if name in _GIVE_BOOLS and result.torch_dtype != torch.bool:
        return None
    if name == "masked_fill":  # Its result is always contiguous.
        return functional if result.is_contiguous else None
    tensors = [operand for operand in operands if isinstance(operand, Description)]
    if any(x.torch_dtype != result.torch_dtype and (x.shape or not result.shape) for x in tensors):
        return None
    if any(x.torch_dtype.is_complex or x.device != result.device for x in tensors):
        return None
    return functional


@functools.cache
def _out_of_place(op: Any) -> Any:
    name = _compat.base_name(op).removesuffix("_")
    functional = getattr(getattr(aten, name, None), _compat.overload_name(op), None)
    if name == _compat.base_name(op) or functional is None or effects.is_random(functional):
        return None
    kinds = [
        [str(argument.type) for argument in _compat.schema_of(one).arguments]
        for one in (op, functional)
    ]
    if kinds[0] != kinds[1]:  # `pow.Scalar` takes the number first.
        functional = aten.pow.Tensor_Scalar if op is aten.pow_.Scalar else None
    if functional is None or effects.writes(functional) or name.startswith("logical_not"):
        return None
    rule = RULES.get(str(functional))
    has_rule = rule is not None and rule.role in (Role.WORK, Role.CONSTANT)
    is_elementwise = torch.Tag.pointwise in functional.tags or name in _ELEMENTWISE
    return (
        functional
        if is_elementwise or (has_rule and name in ("copy", "fill", "masked_fill"))
        else None
    )


def _use_targets_for_results(graph: Graph) -> None:
    """An op that still works in place gives its operand back, so its place alone orders it."""
    for node in list(graph.nodes):
        if (same := node.meta.get("same")) is None:
            continue
        while "same" in same.meta:
            same = same.meta["same"]
        if node.meta.get("requires_grad"):
            same.meta["requires_grad"] = True
        node.replace_all_uses_with(same)
        if node.meta.get("is_unversioned"):
            with graph.inserting_before(node):
                data = nodes.add_node(graph, nodes.data_of, (same,))
            data.meta = {**same.meta, "grad_mode": False}
            node.update_arg(0, data)


def touches(node: Node, memories: Collection[int]) -> bool:
    if not memories:
        return False
    near = (node, *node.all_input_nodes, *nodes.parts_of(node))
    return any(other.meta.get("memory") in memories for other in near)
