"""Keeps autograd's checks of the tensors that a compiled forward saves."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from ... import _compat
from ..._frontend.effects import copy_operands, is_view, op_name
from ..thread_patch import in_this_thread

# The kinds of result that the forward's caller gets as they are. The others are made again.
_HANDED_OVER = ("non_alias", "unsafe_view_alias")
_COPIES = (
    "aten.clone.default",
    "aten.copy.default",
    "aten._to_copy.default",
    "prims.convert_element_type.default",
)


def tracked_results() -> contextlib.AbstractContextManager[None]:
    """A result that is a view of a saved tensor must share its version counter."""
    return in_this_thread(
        *_compat.MAKE_AUTOGRAD_FUNCTION.place(),
        functools.partial(_compat.with_other_forward, _detaching_views),
    )


def _detaching_views(forward: Callable[[list[Any]], Any], metadata: Any) -> Callable[..., Any]:
    """Autograd forbids writes to a view that a ``Function`` returns.

    AOTAutograd hides some under ``_unsafe_view``, which starts a new counter. ``detach`` keeps it.
    """
    positions = [
        position
        for position, info in enumerate(
            metadata.output_info, metadata.num_mutated_inp_runtime_indices
        )
        if info.output_type.name in _HANDED_OVER and issubclass(info.raw_type, torch.Tensor)
    ]
    metadata.num_unsafe_view_outputs = 0

    @functools.wraps(forward)
    def run(inputs: list[Any]) -> list[Any]:
        results = list(forward(inputs))
        detached: dict[int, torch.Tensor] = {}  # A result that is given twice stays one tensor.
        for position in positions:
            view = results[position]
            if _compat.is_view(view):
                results[position] = detached.setdefault(id(view), view.detach())
        return results

    return run


def save_what_inputs_cannot_give_back(joint: Graph) -> None:
    """The partitioner would have the backward compute it again, from an input that has changed.

    The graph may write to the input itself; and a copy is made so that the caller may.
    """
    written = {pair[0] for pair in map(copy_operands, joint.nodes) if pair}
    for node, inputs in readers_of_inputs(joint).items():
        is_checkpointed = "recompute" in node.meta
        if not is_checkpointed and (_is_copy(node) or not written.isdisjoint(inputs)):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def readers_of_inputs(joint: Graph) -> dict[Node, set[Node]]:
    """The steps of a joint graph's forward that read inputs or their views, and those inputs."""
    inputs = joint.find_nodes(op="placeholder")
    bases = {node: node for node in inputs if not str(node.target).startswith("tangents")}
    if len(bases) == len(inputs):
        return {}
    readers = {}
    for node in joint.nodes:
        if node.op != "call_function" or node.meta.get("partitioner_tag") == "is_backward":
            continue
        if is_view(node):
            if node.all_input_nodes[0] in bases:
                bases[node] = bases[node.all_input_nodes[0]]
        elif read := {bases[operand] for operand in node.all_input_nodes if operand in bases}:
            is_size = isinstance(node.meta.get("val"), torch.SymInt)
            if not (is_size or copy_operands(node)):
                readers[node] = read
    return readers


def _is_copy(node: Node) -> bool:
    if op_name(node) not in _COPIES:
        return False
    return node.all_input_nodes[-1].meta["val"].dtype == node.meta["val"].dtype
