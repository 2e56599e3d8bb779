"""Whether a graph can go into a CUDA graph, and whether that pays. It is reckoned, never timed."""

import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from .... import _compat
from ...._frontend import effects
from ...._frontend.description import Description, describe
from ...._frontend.rules import RULES, Role
from ...._ir.program import INDEXED, VIEWS, Program
from ...._runtime.region import region_for
from ...._targets import target_for
from ...graph_function import call_region
from .. import nodes

# Round figures for a recent GPU and its host, in seconds, bytes and operations.
HOST_LAUNCH, HOST_COPY, HOST_REPLAY = 10e-6, 3e-6, 30e-6
DEVICE_LAUNCH, BYTES_A_SECOND = 2e-6, 2e12
TENSOR_OPERATIONS, WIDE_OPERATIONS = 5e14, 5e13
"""In a second, on 16-bit values and on wider ones."""
LEAST_GAIN = 1.25

# Beside views, pointwise ops and those with rules: ops that never wait for the device.
_NEVER_WAITING = frozenset(
    """
    arange empty empty_like empty_strided new_empty new_empty_strided fill_ zero_ copy_ tril triu
    embedding index index_select index_copy index_copy_ gather scatter scatter_ scatter_add cumsum
    max min argmax argmin topk sort repeat roll flip baddbmm mv dot native_dropout rand rand_like
    randn randn_like convolution convolution_backward avg_pool2d avg_pool2d_backward
    _adaptive_avg_pool2d max_pool2d_with_indices_backward native_batch_norm
    native_group_norm_backward upsample_nearest2d upsample_bilinear2d _foreach_copy_ masked_fill_
    _scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention
    _scaled_dot_product_cudnn_attention _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_cudnn_attention_backward _weight_norm_interface glu softplus
    """.split()  # noqa: SIM905
)
# They touch little of their largest operand.
_INDEXING = ("embedding", "index", "index_select", "index_copy_", "gather", "scatter_")


class Capturable(NamedTuple):
    device: torch.device
    fixed: list[int]
    """The inputs that are used where they are."""
    copied: list[int]
    written: list[int]
    launches: int


def capturable(graph: Graph) -> Capturable | None:
    inputs = graph.find_nodes(op="placeholder")
    # An op on the CPU must run at every call, even if it only draws a number that nobody uses.
    nodes_used = [node for node in graph.nodes if node.users or node.target is not operator.getitem]
    tensors = [node for node in nodes_used if isinstance(node.meta.get("val"), Description)]
    devices = {node.meta["val"].device for node in tensors if not _is_literal(node)}
    if len(devices) != 1 or not target_for(device := devices.pop()).has_cuda_graphs:
        return None
    work = [node for node in graph.nodes if node.op == "call_function" and launches(node)]
    if not all(isinstance(node.meta["val"], Description) for node in inputs):
        return None  # A graph would keep a number that varies.
    if not all(map(never_waits, work)) or torch.are_deterministic_algorithms_enabled():
        return None

    written = {nodes.root_of(target) for node in work for target in effects.written_operands(node)}
    is_fixed = [node in written or node.meta.get("is_persistent", False) for node in inputs]
    copied = [n for n, node in enumerate(inputs) if not is_fixed[n] and node.users]
    moved = [inputs[n].meta["val"] for n in copied]
    moved += [node.meta["val"] for node in graph.output_node().args[0] if node]  # type: ignore[union-attr]
    if not all(value.device == device and _has_no_overlaps(value) for value in moved):
        return None
    busy = sum(map(_device_seconds, work))
    graphed = max(
        busy + 2 * sum(map(_bytes, moved)) / BYTES_A_SECOND, HOST_REPLAY + HOST_COPY * len(moved)
    )
    count = len(work) + sum(map(_summed_products, work))
    if HOST_LAUNCH * count < LEAST_GAIN * graphed:
        return None
    fixed = [n for n, flag in enumerate(is_fixed) if flag]
    return Capturable(device, fixed, copied, [n for n in fixed if inputs[n] in written], count)


def _is_literal(node: Node) -> bool:
    """The host reads it, and it is the same at every call."""
    is_constant = node.target in (torch.ops.aten.full.default, torch.ops.aten.scalar_tensor.default)
    readers = {effects.op_name(user) for user in node.users}
    is_copied = any(
        name.startswith(("aten._to_copy", "aten.copy", "aten.index")) for name in readers
    )
    return is_constant and not node.meta["val"].shape and not is_copied


def launches(node: Node) -> bool:
    return node.target is not operator.getitem and nodes.viewed(node) is None


def _summed_products(node: Node) -> int:
    """A region is mostly one kernel. But each of these is another, with one for its vector."""
    if node.target is not call_region:
        return 0
    region = region_for(str(node.args[0]))
    products = sum(RULES[op].role == Role.PRODUCT for op in region.ops)
    return products - sum(value.op == "matmul" for value in region._program.values)


def never_waits(node: Node) -> bool:
    op: Any = node.target
    if op in (torch.ops.aten.masked_fill.Tensor, torch.ops.aten.masked_fill_.Tensor):
        return node.all_input_nodes[-1].meta["val"].device.type == "cpu"  # It reads the value.
    if op is torch.ops.aten.index_put.default:  # It may have a mask.
        return False
    if op is call_region or op is nodes.draw or str(op) in RULES:
        return True
    if not isinstance(op, _compat.OpOverload):
        return False
    return _compat.base_name(op) in _NEVER_WAITING or torch.Tag.pointwise in op.tags


def _has_no_overlaps(value: Description) -> bool:
    """Apart from dims that are only repeated."""
    extent = 1
    for stride, size in sorted(zip(value.strides, value.shape, strict=True)):
        if stride and size > 1:
            if stride < extent:
                return False
            extent = stride * size
    return True


def _device_seconds(node: Node) -> float:
    if "is_idle" in node.meta:
        return 0
    operands = [operand.meta["val"] for operand in node.all_input_nodes]
    described = describe(node)
    results = described if isinstance(described, list) else [described]
    results = [result for result in results if isinstance(result, Description)]
    name = getattr(node.target, "_opname", "")
    sizes = sorted(map(_bytes, operands + results))
    if node.target is call_region:
        sizes = sorted(_region_bytes(region_for(str(node.args[0]))._program, node, results))
    elif name in _INDEXING:
        sizes = [size for size in sizes if size < sizes[-1]]
    seconds = max(DEVICE_LAUNCH, sum(sizes) / BYTES_A_SECOND)
    if operations := _operations(name, operands, results):
        is_narrow = operands[0].torch_dtype.itemsize <= 2
        return max(seconds, operations / (TENSOR_OPERATIONS if is_narrow else WIDE_OPERATIONS))
    return seconds


def _region_bytes(program: Program, node: Node, results: list[Description]) -> Iterator[int]:
    """Without the tables that it indexes."""
    values, tables = program.values, set()
    for value in values:
        if value.op in INDEXED:
            table = values[value.args[0]]
            while table.op in VIEWS:
                table = values[table.args[0]]
            tables.add(table)
    operands: Any = node.args[1:]
    for argument, operand in zip(itertools.cycle(program.arguments), operands):
        if argument not in tables:
            yield _bytes(operand.meta["val"])
    yield from map(_bytes, results)


def _operations(name: str, operands: list[Description], results: list[Description]) -> int:
    """Where one tensor is given twice, it is listed once."""
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        return 2 * results[0].elements * operands[-1].shape[-2]
    if name == "convolution" and len(operands) > 1:
        return 2 * results[0].elements * math.prod(operands[1].shape[1:])
    if name == "convolution_backward" and len(operands) > 2:
        return 4 * operands[0].elements * math.prod(operands[2].shape[1:])
    if "attention" in name:
        keys = operands[min(1, len(operands) - 1)].shape[-2]
        return (10 if "backward" in name else 4) * operands[0].elements * keys
    return 0


def _bytes(value: Description) -> int:
    sizes = zip(value.shape, value.strides, strict=True)
    return math.prod(size for size, stride in sizes if stride) * value.torch_dtype.itemsize
