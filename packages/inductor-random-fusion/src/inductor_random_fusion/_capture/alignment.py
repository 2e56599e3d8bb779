"""Guards the alignment of inputs that reach a dropout on CUDA.

Eager's mask depends on the address of the input, but Dynamo and the graph caches ignore it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .. import _compat
from .._planning.eager import VECTOR_BYTES

DEVICE_TYPE = "cuda"


def _alignment(tensor: torch.Tensor) -> Any:
    return tensor.storage_offset() * tensor.itemsize % VECTOR_BYTES


def _has_alignment(expected: int, value: Any) -> bool:
    return isinstance(value, torch.Tensor) and _alignment(value) == expected


def _storage(node: Node) -> int | None:
    value = node.meta.get("example_value")
    if isinstance(value, _compat.FakeTensor) and value.device.type == DEVICE_TYPE:
        return _compat.storage_id(value) if value.layout == torch.strided else None
    return None


def guard_alignments(gm: GraphModule, inputs: Sequence[Any]) -> tuple[tuple[int, int], ...]:
    """Add the guards to Dynamo's graph, and return each guarded input's place and alignment."""
    dropped = {
        _storage(operand)
        for module in gm.modules()
        if isinstance(module, GraphModule)
        for node in module.graph.nodes
        if "dropout" in str(getattr(node.target, "__name__", node.target))
        for operand in node.all_input_nodes
    } - {None}
    guarded = []
    placeholders = gm.graph.find_nodes(op="placeholder")
    for place, (node, value) in enumerate(zip(placeholders, inputs, strict=False)):
        if _storage(node) in dropped:
            alignment = int(_alignment(value))
            text = f"{node.name} starts {alignment} bytes past a multiple of {VECTOR_BYTES}"
            _compat.guard_input(node, functools.partial(_has_alignment, alignment), text)
            guarded.append((place, alignment))
    return tuple(guarded)
