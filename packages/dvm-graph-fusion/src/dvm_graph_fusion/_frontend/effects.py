"""What an ATen op reads, writes and aliases. Schemas say most of it, and this file the rest."""

import functools
import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from .. import _compat
from .._compat import HigherOrderOperator, OpOverload
from .description import Description, describe

# Views whose schemas do not say so.
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk")
# Norms update these arguments though their schemas do not say so, unless their names have a word
# that says that they only read them.
_STATISTICS = ("running_mean", "running_var")
_READING_WORDS = ("backward", "functional", "no_training", "no_update")
# Ops whose results are certainly memory that nothing else refers to.
_FRESH = (
    *("mm", "bmm", "addmm", "baddbmm", "convolution", "convolution_backward", "embedding"),
    *("zeros", "zeros_like", "new_zeros", "full", "full_like", "new_full"),
)
# Tracing turns these in-place ops into their functional forms, which first copy the whole target.
_SCATTERS = (
    *("index_add", "index_copy", "index_fill", "index_put", "index_reduce", "masked_scatter"),
    *("put", "scatter", "scatter_add", "scatter_reduce"),
)
# Tracing turns ``x[i] = y`` into these steps.
_ASSIGNMENTS = ("aten.slice_scatter.default", "aten.select_scatter.default", "aten.copy.default")

_name_of = functools.cache(str)


def op_name(node: Node) -> str:
    if isinstance(node.target, OpOverload):
        return _name_of(node.target)
    return getattr(node.target, "__name__", str(node.target))


def producer(node: Node) -> Node:
    """The node itself; or, for one result of several, the node that gives them all."""
    while node.target is operator.getitem and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node


def _is_named(op: Any, names: tuple[str, ...]) -> bool:
    return isinstance(op, OpOverload) and op.namespace == "aten" and _compat.base_name(op) in names


@functools.cache
def _written_arguments(op: OpOverload) -> tuple[tuple[int, str], ...]:
    updates_statistics = not any(word in _compat.schema_of(op).name for word in _READING_WORDS)
    return tuple(
        (position, argument.name)
        for position, argument in enumerate(_compat.schema_of(op).arguments)
        if (argument.alias_info is not None and argument.alias_info.is_write)
        or (updates_statistics and argument.name in _STATISTICS)
    )


def writes(op: Any) -> bool:
    return isinstance(op, OpOverload) and bool(_written_arguments(op))


def written_values(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    return [
        args[position] if position < len(args) else kwargs.get(name)
        for position, name in _written_arguments(op)
    ]


def written_operands(node: Node) -> list[Node]:
    found: list[Node] = []
    if isinstance(node.target, OpOverload):
        map_arg(written_values(node.target, node.args, node.kwargs), found.append)
    return found


def in_place_scatter(op: Any) -> Any:
    """The in-place form of an op that changes a few elements; otherwise None."""
    if not _is_named(op, _SCATTERS):
        return None
    overloads = getattr(torch.ops.aten, f"{_compat.base_name(op)}_")
    return getattr(overloads, _compat.overload_name(op), None)


def is_assignment(node: Node) -> bool:
    return op_name(node) in _ASSIGNMENTS


def is_random(op: Any) -> bool:
    return isinstance(op, OpOverload) and torch.Tag.nondeterministic_seeded in op.tags


def is_barrier(node: Node) -> bool:
    """Whether a node may write to memory, or have another effect that order matters for."""
    if node.op != "call_function":
        return node.op in ("call_method", "call_module")
    is_opaque = isinstance(node.target, HigherOrderOperator)
    return is_opaque or writes(node.target) or node.is_impure(impure_random=False)


def may_give_view(op: Any) -> bool:
    return (isinstance(op, OpOverload) and op.is_view) or _is_named(op, _UNDECLARED_VIEWS)


def is_view(node: Node) -> bool:
    """Whether its result is the memory of its first operand, which it does not touch."""
    return may_give_view(producer(node).target)


def before_views(node: Node) -> Node:
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def output_views(graph: Graph) -> list[tuple[list[Node], bool]]:
    """For each output that is a view: it and the views that lead to it, and whether an input or
    another output has the same memory.
    """
    outputs: list[Node] = []  # with repeats, as a result may also be saved
    map_arg(graph.output_node().args, outputs.append)
    chains = [[node] for node in outputs]
    for chain in chains:
        while is_view(chain[-1]):
            chain.append(chain[-1].all_input_nodes[0])
    outputs_of = Counter(chain[-1] for chain in chains)
    return [
        (views, base.op == "placeholder" or outputs_of[base] > 1)
        for *views, base in chains
        if views
    ]


def copy_operands(node: Node) -> tuple[Node, Any] | None:
    """The target and the source of a ``copy_``, which is how a functional graph writes."""
    if node.target is torch.ops.aten.copy_.default:
        return node.all_input_nodes[0], node.args[1]
    return None


def shared_operands(node: Node) -> list[Node]:
    """The operands whose memory its result may be, or that it may keep a reference to."""
    if node.op == "output":
        return []
    if is_view(node) or node.target is operator.getitem:
        return node.all_input_nodes[:1]
    op = node.target
    if isinstance(op, OpOverload) and op.namespace in ("aten", "prims") and not _is_composite(op):
        described = describe(node)
        results = described if isinstance(described, list) else [described]
        # A sparse or nested result is made of the tensors that it was given.
        if not any(isinstance(result, Description) and result.problem for result in results):
            return written_operands(node)
    return node.all_input_nodes


def only_reads(node: Node) -> bool:
    """Whether it is a function of its operands' values alone, and done with them on return."""
    return not (shared_operands(node) or is_barrier(node) or is_random(node.target))


def gives_fresh_memory(node: Node) -> bool:
    op = producer(node).target
    return _is_named(op, _FRESH) and not writes(op)


@functools.cache
def _is_composite(op: OpOverload) -> bool:
    """Such an op is made of others, and its schema need not say if it returns a view."""
    reads_sizes = _compat.schema_of(op).name in ("aten::sym_size", "aten::sym_stride")
    return not reads_sizes and _compat.is_composite(op)
