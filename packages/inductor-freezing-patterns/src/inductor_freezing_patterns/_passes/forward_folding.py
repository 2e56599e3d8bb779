"""Folds a normalisation's scale and shift into the layers that consume it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from .. import _compat
from .._graph.affine import (
    CASTS,
    Operation,
    as_operation,
    carry_axis,
    compose,
    is_float_cast,
    is_rearrangement,
)
from .._graph.frozen_graph import FrozenGraph, only_user, value_of
from .._graph.layers import (
    LAYER_OPS,
    Layer,
    as_layer,
    check_bias,
    copy_cost,
    emit,
    exact_bias,
    exact_weight,
    round_parts,
    rounding_cost,
    scale_channels,
)
from .._ledger import DeclinedError
from .._weights.recipes import Recipe, derive

aten = torch.ops.aten

# Once the mean moves into the bias, the layer's rounding errors grow with mean / deviation.
MAX_OFFSET = {torch.float16: 1.0, torch.bfloat16: 1.0, torch.float32: 16.0, torch.float64: 1e4}


@dataclass(frozen=True)
class Affine:
    """A run of per-channel operations, which turns ``source`` into ``result``."""

    source: Node
    result: Node
    operations: Sequence[Operation]
    axis: int


def fold_forward(frozen: FrozenGraph) -> int:
    """Return how many normalisations lost their weights."""
    count = 0
    for node in list(frozen.graph.nodes):
        affine = None if _compat.is_erased(node) else _affine_from(frozen, node)
        if affine is None or not _leads_to_layer(affine.result):
            continue
        if _is_normalised(affine.source):
            rewrite = "fold_norm"
        elif _is_standardisation(affine.operations):
            rewrite = "fold_batch_norm_forward"
        else:
            continue
        with frozen.attempt(rewrite, affine.result):
            frozen.options.check(rewrite)
            _fold(frozen, affine, rewrite)
            count += 1
    return count


def _affine_from(frozen: FrozenGraph, node: Node) -> Affine | None:
    first = as_operation(frozen, node)
    if first is None or len(first.axes) != 1:
        return None
    operations = [first]
    while (user := only_user(node)) and (operation := as_operation(frozen, user)):
        if operation.axes not in ((), first.axes):
            break
        node = user
        operations.append(operation)
    return Affine(first.data, node, operations, first.axes[0])


def _is_normalised(node: Node) -> bool:
    """Whether the node is something divided by a root, as in LayerNorm and RMSNorm."""
    while is_float_cast(node):
        node = node.all_input_nodes[0]
    factors = [source.target for source in node.all_input_nodes]
    if node.target is aten.mul.Tensor:
        return aten.rsqrt.default in factors
    return node.target is aten.div.Tensor and factors[1:] == [aten.sqrt.default]


def _is_standardisation(operations: Sequence[Operation]) -> bool:
    """Whether the run starts like BatchNorm: less a mean, over a deviation."""
    return [operation.step.kind for operation in operations[:2]] in (["add", "mul"], ["add", "div"])


def _is_passed_through(node: Node) -> bool:
    return is_float_cast(node) or is_rearrangement(node)


def _leads_to_layer(node: Node) -> bool:
    return any(
        user.target in LAYER_OPS or (_is_passed_through(user) and _leads_to_layer(user))
        for user in node.users
    )


def _consumers(frozen: FrozenGraph, node: Node, axis: int | None) -> list[Layer]:
    found = []
    for user in node.users:
        layer = as_layer(frozen, user)
        if layer and layer.input is node:
            if axis != 1:
                raise DeclinedError("the constants do not run along the layer's input channels")
            check_bias(frozen, layer)
            found.append(layer)
        elif is_float_cast(user):
            found += _consumers(frozen, user, axis)
        elif is_rearrangement(user):
            found += _consumers(frozen, user, None if axis is None else carry_axis(user, axis))
        else:
            raise DeclinedError("the result has users other than layers with constant weights")
    return found


def _fold(frozen: FrozenGraph, affine: Affine, rewrite: str) -> None:
    consumers = _consumers(frozen, affine.result, affine.axis)
    new_parts = []
    for layer in consumers:
        frozen.options.check(rewrite, rounding_cost(frozen, layer) or copy_cost(frozen, layer))
        steps = [operation.step for operation in affine.operations]
        scale, shift = compose(steps, layer.input_width, layer.device)
        if shift and (layer.is_padded or layer.is_transposed):
            raise DeclinedError("the shift would not reach the convolution's padding")
        if rewrite == "fold_batch_norm_forward":
            if value_of(affine.source).dtype != layer.dtype:
                raise DeclinedError("the input would be rounded before it is normalised")
            _, offset = compose(steps[:2], layer.input_width, layer.device)
            shift = derive(_checked_shift, shift, offset, MAX_OFFSET[layer.dtype])
        new_parts.append(_folded_parts(frozen, layer, scale, shift))

    # Any layer's constants may still decline, so all are computed before the first edit.
    frozen.constants([part for parts in new_parts for part in parts])
    for layer, parts in zip(consumers, new_parts, strict=True):
        frozen.replace(layer.node, emit(frozen, layer, parts))
    source, dtype = affine.source, value_of(affine.result).dtype
    if value_of(source).dtype != dtype:
        source = frozen.call(affine.result, CASTS[0], source, dtype)
    frozen.replace(affine.result, source)


def _folded_parts(
    frozen: FrozenGraph, layer: Layer, scale: Recipe | None, shift: Recipe | None
) -> list[Recipe]:
    weight, bias = exact_weight(frozen, layer), exact_bias(frozen, layer)
    in_axis = 1 - layer.out_axis
    if shift:
        products = derive(scale_channels, weight, shift, in_axis, layer.groups)
        bias = derive(_plus_sums, bias, products, layer.out_axis)
    scaled = scale and derive(scale_channels, weight, scale, in_axis, layer.groups)
    return round_parts(frozen, layer, scaled, bias if shift or layer.bias else None)


def _plus_sums(bias: torch.Tensor, products: torch.Tensor, out_axis: int) -> torch.Tensor:
    return bias + products.sum([axis for axis in range(products.dim()) if axis != out_axis])


def _checked_shift(shift: torch.Tensor, offset: torch.Tensor, limit: float) -> torch.Tensor:
    if not offset.abs().max() <= limit:
        raise DeclinedError("the mean is too large beside the deviation for this precision")
    return shift
