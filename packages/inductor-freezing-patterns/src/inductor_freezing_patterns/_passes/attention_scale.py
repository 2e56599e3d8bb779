"""Folds a scalar that multiplies the queries, or the scores, into the query projection."""

import itertools
import operator
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .._graph.affine import Operation, as_operation, carry_axis, compose, is_rearrangement
from .._graph.frozen_graph import FrozenGraph, only_user, value_of
from .._graph.layers import (
    Layer,
    as_layer,
    check_bias,
    copy_cost,
    layers,
    rescale_outputs,
    rounding_cost,
)
from .._weights.recipes import derive

aten = torch.ops.aten

SPLIT_DIM_ARGUMENT = {aten.split.Tensor: 2, aten.split_with_sizes.default: 2, aten.unbind.int: 1}


class Piece(NamedTuple):
    """A node that holds a layer's columns from ``start`` to ``stop``, as shares of them all."""

    node: Node
    start: Fraction
    stop: Fraction


def fold_attention_scales(frozen: FrozenGraph) -> int:
    """Return how many scales were folded."""
    count = 0
    for node in layers(frozen):
        layer = as_layer(frozen, node)
        if layer is None or layer.is_conv:
            continue
        for piece in _pieces(layer):
            if found := _scale_after(frozen, piece.node):
                with frozen.attempt("fold_attention_scale", found[0]):
                    cost = rounding_cost(frozen, layer, [found[1].step]) or copy_cost(frozen, layer)
                    frozen.options.check("fold_attention_scale", cost)
                    check_bias(frozen, layer)
                    _fold(frozen, layer, piece, *found)
                    count += 1
                break
    return count


def _pieces(layer: Layer) -> list[Piece]:
    """The projection's output, or its disjoint parts if it holds queries, keys and values."""
    whole = [Piece(layer.node, Fraction(0), Fraction(1))]
    node: Node = layer.node
    axis: int | None = 1
    while axis is not None and (user := only_user(node)) and is_rearrangement(user):
        node, axis = user, carry_axis(user, axis, may_split=True)
    if axis is None:
        return whole
    size = value_of(node).shape[axis]
    pieces = []
    for user in node.users:
        ranges = _ranges_taken(user, axis, size)
        if not ranges:
            return whole
        pieces += [
            Piece(n, Fraction(start, size), Fraction(stop, size)) for n, start, stop in ranges
        ]
    pieces.sort(key=lambda piece: piece.start)
    return pieces if all(a.stop <= b.start for a, b in itertools.pairwise(pieces)) else whole


def _ranges_taken(node: Any, axis: int, size: int) -> list[tuple[Node, int, int]]:
    """The ranges of the axis that a select, slice or split hands on; none for anything else."""
    if len(node.all_input_nodes) != 1 or node.kwargs:
        return []
    rank = value_of(node.all_input_nodes[0]).dim()
    if node.target is aten.select.int and node.args[1] % rank == axis:
        return [(node, node.args[2] % size, node.args[2] % size + 1)]
    if node.target is aten.slice.Tensor and len(node.args) == 4 and node.args[1] % rank == axis:
        return [(node, *slice(*node.args[2:]).indices(size)[:2])]
    if node.target in SPLIT_DIM_ARGUMENT:
        dim = (*node.args, 0)[SPLIT_DIM_ARGUMENT[node.target]]
        if dim % rank == axis and all(user.target is operator.getitem for user in node.users):
            sizes = (part.shape[axis] if part.dim() == rank else 1 for part in value_of(node))
            bounds = list(itertools.pairwise([0, *itertools.accumulate(sizes)]))
            return [(user, *bounds[user.args[1]]) for user in node.users]
    return []


def _scale_after(frozen: FrozenGraph, node: Node) -> tuple[Node, Operation] | None:
    """A scalar factor on the node, before or after the one batched product that it enters."""
    scale, products = None, 0
    while (user := only_user(node)) and not (scale and products):
        operation = as_operation(frozen, user)
        if operation and not scale and not operation.axes and operation.step.kind != "add":
            if value_of(user).dtype != value_of(node).dtype:
                return None
            scale = user, operation
        elif user.target is aten.bmm.default and not products and len(user.all_input_nodes) == 2:
            products += 1
        elif not is_rearrangement(user):
            return None
        node = user
    return scale if products else None


def _fold(
    frozen: FrozenGraph, layer: Layer, piece: Piece, node: Node, operation: Operation
) -> None:
    scale, _ = compose([operation.step], layer.width, layer.device)
    if scale:
        start, stop = int(piece.start * layer.width), int(piece.stop * layer.width)
        rescale_outputs(frozen, layer, derive(_ones_outside, scale, start, stop), None)
    # The operation's input may be the layer itself, which has just been replaced.
    (data,) = (source for source in node.all_input_nodes if source not in frozen.recipes)
    frozen.replace(node, data)


def _ones_outside(scale: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    result = torch.ones_like(scale)
    result[start:stop] = scale[start:stop]
    return result
