"""Removes what tracing leaves in a graph that no region could make."""

import operator

import torch
from torch.fx import Graph

from .description import Description, describe
from .effects import is_assignment

aten = torch.ops.aten


def close_gaps(graph: Graph) -> None:
    """Tracing gives a step of an assignment the strides of the window that it is for.

    Where only the next step reads it, it may as well be contiguous.
    """
    for node in graph.nodes:
        value = node.meta.get("val")
        if is_assignment(node) and isinstance(value, torch.Tensor):
            is_source = all(is_assignment(u) and u.args[0] is not node for u in node.users)
            described = Description.of(value)
            if is_source and not described.problem and not described.is_dense:
                node.meta["val"] = value.new_empty(value.shape)


def drop_empty_buffers(graph: Graph) -> None:
    """On CUDA, ``log_sigmoid`` saves an empty buffer for its backward."""
    for node in graph.find_nodes(op="call_function", target=aten.log_sigmoid_forward.default):
        for part in node.users.copy():
            if part.target is not operator.getitem or part.args[1] != 1:
                continue
            buffer = describe(part)
            if len(buffer.shape) == 1 and buffer.is_empty:
                layout = {"dtype": buffer.torch_dtype, "device": buffer.device}
                part.target, part.args, part.kwargs = aten.empty.memory_format, ([0],), layout
