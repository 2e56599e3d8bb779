"""Folds the arithmetic that follows a layer, BatchNorm included, into its weight and bias."""

import torch
from torch.fx import Node

from .._graph.affine import (
    CASTS,
    Step,
    as_operation,
    carry_axis,
    compose,
    holds_every_value_of,
    is_float_cast,
    is_rearrangement,
)
from .._graph.frozen_graph import FrozenGraph, only_user, value_of
from .._graph.layers import Layer, as_layer, check_bias, layers, rescale_outputs, rounding_cost
from .._ledger import DeclinedError
from .._weights.recipes import Recipe, derive

aten = torch.ops.aten


def fold_binary_ops(frozen: FrozenGraph) -> int:
    """Return how many layers took in a chain of operations."""
    count = 0
    for node in layers(frozen):
        layer = as_layer(frozen, node)
        if layer is None:
            continue
        chain, obstacle = _chain_after(frozen, layer)
        if not chain and not obstacle:
            continue
        rewrite = "fold_conv" if layer.is_conv else "fold_linear"
        with frozen.attempt(rewrite, node):
            if not chain:
                raise DeclinedError(obstacle)
            steps = [step for step in chain.values() if step]
            scale, shift = compose(steps, layer.width, layer.device)
            cost = rounding_cost(frozen, layer, steps)
            if cost and getattr(frozen.options, rewrite) is None and len(steps) > 2:
                _bypass(frozen, list(chain), _scale_and_shift(frozen, layer, scale, shift))
            frozen.options.check(rewrite, cost)
            check_bias(frozen, layer)
            _bypass(frozen, list(chain), rescale_outputs(frozen, layer, scale, shift))
            count += 1
    return count


def _chain_after(frozen: FrozenGraph, layer: Layer) -> tuple[dict[Node, Step | None], str]:
    """The longest run of nodes that can be folded, and what stopped it, if that is of interest."""
    seen: dict[Node, Step | None] = {}
    length, obstacle = 0, ""
    node, axis = layer.node, 1
    is_rounded = True
    while (user := only_user(node)) is not None:
        step = None
        if operation := as_operation(frozen, user):
            if operation.axes not in ((), (axis,)):
                obstacle = "the constant varies along more than the channels"
                break
            step = operation.step
            # BatchNorm computes in float32, but eager rounds its result to its input's dtype.
            is_rounded = is_rounded and "batch_norm" in str(user.meta.get("original_aten"))
        elif is_float_cast(user) and holds_every_value_of(value_of(user).dtype, layer.dtype):
            is_rounded = False
        elif is_rearrangement(user) and (carried := carry_axis(user, axis)) is not None:
            axis = carried
        elif not (node is layer.node and _drops_last_rows(user)):
            break
        node, seen[user] = user, step
        is_rounded = is_rounded or value_of(user).dtype == layer.dtype
        if any(seen.values()):
            if is_rounded:
                length = len(seen)
            else:
                obstacle = "the result is kept in more precision than the layer has"
    else:
        if is_rounded and any(as_operation(frozen, user) for user in node.users):
            obstacle = "the layer's output has other users"
    return dict(list(seen.items())[:length]), obstacle


def _drops_last_rows(node: Node) -> bool:
    """As Inductor does after a GPU product whose rows it has padded."""
    return node.target is aten.slice.Tensor and len(node.args) == 4 and node.args[1:3] == (0, 0)


def _scale_and_shift(
    frozen: FrozenGraph, layer: Layer, scale: Recipe | None, shift: Recipe | None
) -> Node:
    """The next best thing to a fold: at most two float32 operations, with the weight untouched."""
    shape = (-1, *[1] * (value_of(layer.node).dim() - 2))
    wanted = {op: vector for op, vector in ((aten.mul, scale), (aten.add, shift)) if vector}
    constants = frozen.constants([derive(_float32, v, shape) for v in wanted.values()])
    result, following = layer.node, layer.node.next
    for op, constant in zip(wanted, constants, strict=True):
        result = frozen.call(following, op.Tensor, result, constant)
    return frozen.call(following, CASTS[0], result, layer.dtype)


def _float32(vector: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    result = vector.float().view(shape)
    if not result.isfinite().all():
        raise DeclinedError("the folded constants are not finite in torch.float32")
    return result


def _bypass(frozen: FrozenGraph, chain: list[Node], result: Node) -> None:
    """Give the chain's users the folded layer's result, in the shape and dtype that they had."""
    last = chain[-1]
    for node in chain:
        if is_rearrangement(node) or _drops_last_rows(node):
            result = frozen.call(last, node.target, result, *node.args[1:], **node.kwargs)
    dtype: torch.dtype = value_of(last).dtype
    if dtype != value_of(result).dtype:
        result = frozen.call(last, CASTS[0], result, dtype)
    frozen.replace(last, result)
