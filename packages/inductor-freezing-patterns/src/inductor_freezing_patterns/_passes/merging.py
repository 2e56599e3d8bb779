"""Merges layers that read the same input into one."""

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from .. import _compat
from .._graph.affine import same_shape
from .._graph.aliasing import READS_STORAGE, is_exposed, readers
from .._graph.frozen_graph import FrozenGraph, only_user, value_of
from .._graph.layers import (
    Layer,
    as_layer,
    check_bias,
    emit,
    exact_bias,
    exact_weight,
    layers,
    round_parts,
    rounding_cost,
)
from .._ledger import DeclinedError
from .._weights.lending import source_of
from .._weights.recipes import Source, derive

aten = torch.ops.aten

# GPU kernels want rows, and the pieces cut from them, to start on 16 bytes.
GPU_WIDTH_MULTIPLE = 8


def merge_layers(frozen: FrozenGraph) -> None:
    # Merging replaces the inputs of later layers, so each family is read when its turn comes.
    for family in _families(frozen):
        members = [layer for node in family if (layer := as_layer(frozen, node))]
        rewrite = _name(members[0])
        with frozen.attempt(rewrite, family[0]):
            frozen.options.check(rewrite, _loss(members))
            _merge(frozen, _mergeable(frozen, members))


def add_summed_layers(frozen: FrozenGraph) -> int:
    """Turn ``a(x) + b(x)`` into one layer with the summed weights. Return how many sums went."""
    count = 0
    for node in list(frozen.graph.find_nodes(op="call_function", target=aten.add.Tensor)):
        terms = [_summand(frozen, source) for source in node.all_input_nodes]
        if len(terms) != 2 or not (terms[0] and terms[1]) or node.kwargs:
            continue
        left, right = terms[0], terms[1]
        first, second = node.all_input_nodes
        if _family(left) != _family(right) or left.width != right.width:
            continue
        if not same_shape(value_of(first), value_of(second)):
            continue
        with frozen.attempt(_name(left), node):
            frozen.options.check(_name(left), rounding_cost(frozen, left))
            check_bias(frozen, left)
            check_bias(frozen, right)
            weight, bias = (
                derive(torch.add, exact(frozen, left), exact(frozen, right))
                for exact in (exact_weight, exact_bias)
            )
            parts = round_parts(frozen, left, weight, bias if left.bias or right.bias else None)
            frozen.replace(left.node, emit(frozen, left, parts))
            frozen.replace(node, node.all_input_nodes[0])
            count += 1
    return count


def _summand(frozen: FrozenGraph, node: Node) -> Layer | None:
    """The layer behind a term of a sum, if nothing else reads it."""
    if node.target is aten.reshape.default and only_user(node):
        node = node.all_input_nodes[0]
    return as_layer(frozen, node) if only_user(node) else None


def _name(layer: Layer) -> str:
    return "merge_convs" if layer.is_conv else "merge_linears"


def _family(layer: Layer) -> tuple[Any, ...]:
    """What layers must share to be computed together."""
    weight = value_of(layer.weight)
    kernel = (weight.shape[2:], weight.dim_order()) if layer.is_conv else None
    annotations = repr(layer.node.meta.get("custom"))  # such as the CUDA stream
    return layer.input, repr(layer.geometry), kernel, annotations


def _families(frozen: FrozenGraph) -> list[list[Node]]:
    families = collections.defaultdict(list)
    for node in layers(frozen):
        if layer := as_layer(frozen, node):
            families[_family(layer)].append(node)
    return [family for family in families.values() if len(family) > 1]


def _loss(members: Sequence[Layer]) -> str | None:
    first = members[0]
    on_cpu = first.device.type == "cpu"
    if first.groups > 1 and (not on_cpu or first.groups == first.input_width):
        return "the parts of a grouped convolution have to be copied apart"
    if on_cpu and first.is_conv and 0 < len(_relus(members)) < len(members):
        return "oneDNN could no longer fuse the ReLU that only some of them have"
    return None


def _relus(members: Sequence[Layer]) -> list[Node]:
    users = (only_user(layer.node) for layer in members)
    return [user for user in users if user and user.target is aten.relu.default]


def _mergeable(frozen: FrozenGraph, members: Sequence[Layer]) -> list[Layer]:
    kept, reason = [], None
    for layer in members:
        try:
            check_bias(frozen, layer)
            if any(reader.target in READS_STORAGE for reader in readers(layer.node)):
                raise DeclinedError("an output is read through its storage")
            kept.append(layer)
        except DeclinedError as error:
            reason = error
    if reason and len(kept) < 2:
        raise reason
    return kept


def _merge(frozen: FrozenGraph, members: Sequence[Layer]) -> None:
    first = members[0]
    ordered = sorted(members, key=lambda layer: layer.width % GPU_WIDTH_MULTIPLE != 0)
    widths = [layer.width // first.groups for layer in ordered]
    is_gpu_linear = first.device.type == "cuda" and not first.is_conv
    padding = -sum(widths) % GPU_WIDTH_MULTIPLE if is_gpu_linear else 0

    # Joining is exact, so a weight is widened only if alpha has to be multiplied in.
    weights = [
        frozen.recipes[layer.weight] if layer.alpha == 1 else exact_weight(frozen, layer)
        for layer in ordered
    ]
    weight = derive(_joined, weights, first.out_axis, first.groups, padding)
    bias = None
    if any(layer.bias for layer in members):
        biases = [exact_bias(frozen, layer) for layer in ordered]
        bias = derive(_joined, biases, 0, first.groups, padding)
    parts = round_parts(frozen, first, weight, bias)
    parts[0].pieces = _pieces(frozen, ordered)
    merged = emit(frozen, first, parts)

    # oneDNN fuses a ReLU into the layer, but only if no slice comes between them.
    results, relus = [layer.node for layer in ordered], _relus(ordered)
    if len(relus) == len(results):
        merged, results = frozen.call(first.node, aten.relu.default, merged), relus

    start, pieces = 0, []
    for result, width in zip(results, widths, strict=True):
        piece = _channels(frozen, first, merged, start, width)
        if first.groups > 1 or is_exposed(result):
            layout = _compat.suggest_memory_format(value_of(result))
            piece = frozen.call(first.node, aten.clone.default, piece, memory_format=layout)
        pieces.append(piece)
        start += width
    for result, piece in zip(results, pieces, strict=True):
        frozen.replace(result, piece)


def _pieces(frozen: FrozenGraph, members: Sequence[Layer]) -> tuple[Source, ...]:
    """The linears' own weights, if the merged one is their bytes in a row."""
    pieces: list[Source] = []
    for layer in members:
        source = source_of(frozen.recipes[layer.weight])
        is_by_rows = value_of(layer.weight).stride() == (1, layer.input_width)
        if not source or source in pieces or layer.is_conv or layer.alpha != 1 or not is_by_rows:
            return ()
        pieces.append(source)
    return tuple(pieces)


def _channels(frozen: FrozenGraph, first: Layer, merged: Node, start: int, width: int) -> Node:
    """One member's channels, which lie at the same place in each group."""

    def call(op: Any, *args: Any) -> Node:
        return frozen.call(first.node, op, *args)

    if first.groups == 1:
        return call(aten.slice.Tensor, merged, 1, start, start + width)
    batch, _, *space = (
        size if isinstance(size, int) else call(aten.sym_size.int, merged, dim)
        for dim, size in enumerate(value_of(merged).shape)
    )
    per_group = value_of(merged).shape[1] // first.groups
    grouped = call(aten.reshape.default, merged, [batch, first.groups, per_group, *space])
    piece = call(aten.slice.Tensor, grouped, 2, start, start + width)
    return call(aten.reshape.default, piece, [batch, first.groups * width, *space])


def _joined(parts: Sequence[torch.Tensor], axis: int, groups: int, padding: int) -> torch.Tensor:
    """Concatenate output channels group by group. Axis 1 holds one group's channels already."""
    if padding:
        shape = list(parts[0].shape)
        shape[axis] = padding
        parts = [*parts, parts[0].new_zeros(shape)]
    if axis == 1:
        # Linears are stored transposed, and joining them that way round is a plain copy.
        return torch.cat([part.transpose(0, 1) for part in parts]).transpose(0, 1)
    return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], dim=1).flatten(0, 1)
