"""Has max pooling save a byte for each result, and neither its indices nor its image."""

import operator
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from .._ir.errors import DeclinedError
from .channels_last import is_channels_last
from .description import Description, describe
from .effects import op_name, producer
from .lowering import Lowering
from .own_ops import MAX_POOL_BACKWARD, MAX_POOL_WITH_OFFSETS, indices_from_offsets

aten = torch.ops.aten

_DEFAULTS = (None, (), (0,), (1,), False)


def use_pooling_offsets(joint: Graph, denied: Collection[str]) -> None:
    """Wherever only its backward uses the indices, and both halves can be fused."""
    for pool in [n for n in joint.nodes if n.target is aten.max_pool2d_with_indices.default]:
        picks = [user for user in pool.users if user.target is operator.getitem]
        indices = [pick for pick in picks if pick.args[1] != 0 and pick.users]
        if op_name(pool) in denied or len(indices) != 1 or len(picks) != len(pool.users):
            continue
        if pool.kwargs or not all(_is_backward_of(user, pool) for user in indices[0].users):
            continue
        _rewrite(pool, indices[0], denied)


def as_recorded(node: Node, saved: torch.Tensor) -> torch.Tensor:
    """What a node of the graph before the rewrite had, given what was saved for it."""
    pool = producer(node)
    if pool.target is not aten.max_pool2d_with_indices.default:
        return saved
    if saved.dtype == describe(node).torch_dtype:
        return saved
    width = describe(pool.all_input_nodes[0]).shape[-1]
    return indices_from_offsets(saved, width, *_windows(pool.args[1:]))


def _is_backward_of(node: Node, pool: Node) -> bool:
    if node.target is not aten.max_pool2d_with_indices_backward.default or node.kwargs:
        return False
    return _windows(node.args[2:-1]) == _windows(pool.args[1:])


def _windows(given: tuple[Any, ...]) -> tuple[Any, ...]:
    """With the defaults filled in, and two numbers in each list."""
    filled: list[Any] = [*given, *_DEFAULTS[len(given) :]]
    window, stride, padding, dilation, ceil_mode = filled
    lists = (window, stride or window, padding, dilation)
    return *([numbers[0], numbers[-1]] for numbers in lists), ceil_mode


def _rewrite(pool: Node, indices: Node, denied: Collection[str]) -> None:
    backwards, windows = list(indices.users), _windows(pool.args[1:])
    size = list(describe(pool.all_input_nodes[0]).shape[-2:])
    if not all(type(length) is int for length in size):
        return
    before = [(n, n.target, n.args, n.meta) for n in (pool, indices, *backwards)]

    offsets = _as_bytes(indices.meta["val"])
    pool.target, pool.args = MAX_POOL_WITH_OFFSETS, (pool.args[0], *windows)
    pool.meta = {**pool.meta, "val": (pool.meta["val"][0], offsets)}
    indices.meta = {**indices.meta, "val": offsets}
    for node in backwards:
        layout = is_channels_last(describe(node))
        node.target, node.args = MAX_POOL_BACKWARD, (node.args[0], indices, size, layout, *windows)

    if not _are_supported(pool.graph, [pool, *backwards], denied):
        for node, target, args, meta in before:
            node.target, node.args, node.meta = target, args, meta


def _as_bytes(value: Any) -> Any:
    if isinstance(value, Description):
        return value._replace(torch_dtype=torch.uint8)
    return value.new_empty_strided(value.shape, value.stride(), dtype=torch.uint8)


def _are_supported(graph: Graph, nodes: Iterable[Node], denied: Collection[str]) -> bool:
    lowering = Lowering(graph, denied)
    try:
        for node in nodes:
            lowering.support(node)
    except DeclinedError:
        return False
    finally:
        for source in lowering.symbols.values():
            if source.op != "placeholder":  # The lowering added it, to read a size from.
                graph.erase_node(source)
    return True
