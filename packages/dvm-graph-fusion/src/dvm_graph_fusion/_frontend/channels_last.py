"""Keeps images channels-last from one convolution to the next.

Tensor cores want that layout, and cuDNN otherwise converts each operand and result by itself.
A converted image reaches only ops whose values do not depend on layout. Every other user, such as
a view, a random op or the graph's output, gets a copy with the strides that were traced.
"""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from .. import _compat
from .._targets import target_for
from . import effects
from .description import Description, describe

aten = torch.ops.aten

# For each kind of convolution, which argument is the filter.
_FILTER = {aten.convolution.default: 1, aten.convolution_backward.default: 2}
# Beside the ops that are tagged as pointwise.
_FOLLOWERS = """
_native_batch_norm_legit_functional _native_batch_norm_legit_no_training native_batch_norm_backward
max_pool2d_with_indices max_pool2d_with_indices_backward avg_pool2d avg_pool2d_backward
_adaptive_avg_pool2d _adaptive_avg_pool2d_backward cat constant_pad_nd mean sum _to_copy
hardswish hardswish_backward hardsigmoid hardsigmoid_backward hardtanh hardtanh_backward
leaky_relu leaky_relu_backward elu elu_backward mish mish_backward
""".split()  # noqa: SIM905
MAX_COPIED_SHARE = 1 / 3
"""Of the elements that cuDNN would have converted."""


def use_channels_last(graph: Graph, everywhere: bool) -> None:
    """``graph`` is functional. Unless ``everywhere``, it is changed only where that pays."""
    members: dict[Node, None] = {}
    images: dict[Node, None] = {}
    for node in graph.nodes:
        if node.target is operator.getitem:
            joins = node.args[0] in members
        elif any(operand in images for operand in node.all_input_nodes):
            joins = (node.target in _FILTER or _is_follower(node)) and _has_plain_results(node)
        else:
            joins = node.target in _FILTER and _has_plain_results(node)
            joins = joins and (everywhere or _uses_tensor_cores(node))
        if joins:
            members[node] = None
            if _is_image(describe(node)):
                images[node] = None

    leaving = [image for image in images if not all(user in members for user in image.users)]
    if not members or not (everywhere or _pays(members, images, leaving)):
        return
    for image in leaving:
        with graph.inserting_after(image):
            copy = _copy(graph, image, torch.contiguous_format, image)
        for user in [user for user in image.users if user is not copy and user not in members]:
            user.replace_input_with(image, copy)
    copies: dict[Node, Node] = {}
    for node in members:
        for operand in node.all_input_nodes if node.target in _FILTER else ():
            if operand not in images and _needs_copy(describe(operand)):
                if operand not in copies:
                    with graph.inserting_before(node):
                        copies[operand] = _copy(graph, operand, torch.channels_last, node)
                node.replace_input_with(operand, copies[operand])
        node.meta["val"] = _laid_out(node.meta.get("val"), torch.channels_last)


def is_channels_last(image: Description) -> bool:
    """In the example that is being compiled."""
    strides = [_compat.size_hint(stride) for stride in image.strides]
    return len(strides) == 4 and strides[1] == 1 and strides[3] != 1


def _is_follower(node: Node) -> bool:
    op = node.target
    if not isinstance(op, _compat.OpOverload) or op.namespace != "aten":
        return False
    if not effects.only_reads(node):
        return False
    return torch.Tag.pointwise in op.tags or op.overloadpacket.__name__ in _FOLLOWERS


def _is_image(value: Any) -> bool:
    return isinstance(value, Description) and len(value.shape) == 4


def _results(node: Node) -> list[Description]:
    described = describe(node)
    results = described if isinstance(described, list) else [described]
    return [result for result in results if isinstance(result, Description)]


def _has_plain_results(node: Node) -> bool:
    """Each is a contiguous image, or has too few dims to take a layout from one."""
    results = _results(node)
    if "stream" in node.meta.get("custom", ()) or any(result.problem for result in results):
        return False
    if node.target in _FILTER and not _is_image(describe(node.all_input_nodes[0])):
        return False
    return bool(results) and all(
        _has_layout(result, torch.contiguous_format) if _is_image(result) else len(result.shape) < 2
        for result in results
    )


def _uses_tensor_cores(convolution: Node) -> bool:
    image = describe(convolution.all_input_nodes[0])
    return image.torch_dtype in target_for(image.device).tensor_core_dtypes


def _pays(members: Iterable[Node], images: dict[Node, None], leaving: list[Node]) -> bool:
    """Filters are left out, as they are converted either way."""
    convolutions = [node for node in members if node.target in _FILTER]
    filters = {node.args[_FILTER[node.target]] for node in convolutions}  # type: ignore[index]
    for node in convolutions:
        if node.target is aten.convolution_backward.default:
            filters.update(user for user in node.users if user.args[1] == 1)

    def elements(nodes: Iterable[Node]) -> int:
        values = [describe(node) for node in nodes if node not in filters]
        return sum(value.elements for value in values if _is_image(value))

    entering = {x for node in members for x in node.all_input_nodes if x not in images}
    saved = sum(elements([node, *node.all_input_nodes]) for node in convolutions)
    return elements([*entering, *leaving]) <= MAX_COPIED_SHARE * saved


def _needs_copy(value: Any) -> bool:
    if not _is_image(value) or _has_layout(value, torch.channels_last):
        return False
    _, channels, *area = (_compat.statically_true(size == 1) for size in value.shape)
    return not ((channels or all(area)) and _has_layout(value, torch.contiguous_format))


def _strides(shape: Any, layout: torch.memory_format) -> tuple[Any, ...]:
    _, channels, height, width = shape
    if layout == torch.channels_last:
        return height * width * channels, 1, width * channels, channels
    return channels * height * width, height * width, width, 1


def _has_layout(image: Description, layout: torch.memory_format) -> bool:
    pairs = zip(image.strides, _strides(image.shape, layout), strict=True)
    return all(_compat.statically_true(actual == wanted) for actual, wanted in pairs)


def _laid_out(value: Any, layout: torch.memory_format) -> Any:
    if isinstance(value, Description):
        return value._replace(strides=_strides(value.shape, layout)) if _is_image(value) else value
    if isinstance(value, tuple | list):
        return tuple(_laid_out(member, layout) for member in value)
    if not isinstance(value, torch.Tensor) or value.dim() != 4:
        return value
    return value.new_empty_strided(value.shape, _strides(value.shape, layout))


def _copy(graph: Graph, source: Node, layout: torch.memory_format, neighbour: Node) -> Node:
    """The neighbour's tags say which half of a joint graph the copy is in."""
    copy = graph.call_function(aten.clone.default, (source,), {"memory_format": layout})
    copy.meta = {**neighbour.meta, "val": _laid_out(source.meta["val"], layout)}
    if "offset" in copy.meta:
        copy.meta["offset"] = 0
    copy.meta["tensor_meta"] = source.meta.get("tensor_meta")
    return copy
