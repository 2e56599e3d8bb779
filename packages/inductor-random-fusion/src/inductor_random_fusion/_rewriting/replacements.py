"""Builds what stands in for one random op: a draw, and the ordinary ops that follow it."""

import operator

import torch
from torch.fx import Node

from .. import _compat
from .._draws.formulas import rounded, working_dtype
from .._draws.recipe import Int
from .._planning.common import Plan, memory_order
from .._planning.requests import Request, arguments, example, is_in_place, written_as
from .._runtime import operators
from .builder import CONVERT, Builder
from .partitioning import pin_to_phase, prefer_recomputing

aten = torch.ops.aten


def cpu_dropout_scale(keep: float, dtype: torch.dtype) -> float:
    """F.dropout on the CPU divides a tensor of the input's dtype by the share that it keeps."""
    return rounded(1 / rounded(keep, working_dtype(dtype)), dtype)


def fused_draw(node: Node, request: Request, plan: Plan, reservation: Node, slot: Int) -> Node:
    build = Builder(node)
    order = memory_order(request.stride)
    size = [request.size[dimension] for dimension in order]
    if plan.in_memory_order:
        index_stride = list(_compat.contiguous_strides(size))
    else:
        row_major = _compat.contiguous_strides(request.size)
        index_stride = [row_major[dimension] for dimension in order]
    recipe = plan.recipe.as_arguments()
    drawn = build.call(operators.draw, reservation, slot, size, index_stride, *recipe)
    if _cheap_to_redraw(plan, size, index_stride):
        prefer_recomputing(drawn)
    if order != sorted(order):
        drawn = build.call(aten.permute.default, drawn, [*map(order.index, sorted(order))])
    if request.method == "normal":
        return _scale_and_shift(build, node, drawn)
    if request.method == "bernoulli_" and plan.recipe.formula != "mask":
        return _compare(build, node, request, plan, drawn)
    return drawn


def _cheap_to_redraw(plan: Plan, size: list[Int], index_stride: list[Int]) -> bool:
    """Whether this is a mask whose neighbouring elements are sure to share their blocks."""
    spread = plan.recipe.spread
    run = spread.run if spread.threads else spread.per_block
    if plan.recipe.formula != "mask" or run < spread.per_block or not size:
        return False
    return all(map(_compat.statically_known_true, (index_stride[-1] == 1, size[-1] % run == 0)))


def _require(build: Builder, valid: Node, message: str) -> None:
    any_invalid = build.call(aten.any.default, build.call(aten.logical_not.default, valid))
    check = build.call(operators.check, build.call(aten.logical_not.default, any_invalid), message)
    pin_to_phase(check)


def _scale_and_shift(build: Builder, node: Node, standard: Node) -> Node:
    given = arguments(node)
    if isinstance(given["std"], Node):
        valid = build.call(aten.ge.Scalar, given["std"], 0)
        _require(build, valid, "normal expects all elements of std >= 0.0")
    scaled = build.call(aten.mul.Tensor, standard, given["std"])
    return build.call(aten.add.Tensor, scaled, given["mean"])


def _compare(build: Builder, node: Node, request: Request, plan: Plan, unit: Node) -> Node:
    name = request.tensors[0]
    if name is None:
        return build.call(aten.lt.Scalar, unit, *request.reals)
    p = build.convert(arguments(node)[name], working_dtype(request.dtype))
    bounds = build.call(aten.ge.Scalar, p, 0), build.call(aten.le.Scalar, p, 1)
    valid = build.call(aten.logical_and.default, *bounds)
    _require(build, valid, "Expected p_in >= 0 && p_in <= 1 to be true, but got false.")
    includes_one = plan.recipe.formula == "cuda_unit"
    return build.call(aten.le.Tensor if includes_one else aten.lt.Tensor, unit, p)


def aten_draw(node: Node, request: Request, after: Node | None) -> Node:
    given = arguments(node)
    return Builder(node).call(
        operators.aten_draw,
        after,
        request.method,
        list(request.size),
        list(request.stride),
        list(request.reals),
        list(request.integers),
        *(name and given[name] for name in request.tensors),
        dtype=request.dtype,
        device=request.device,
        pin_memory=request.pin_memory,
    )


def substitute(node: Node, request: Request, drawn: Node) -> None:
    """Make ``node``'s users use ``drawn``, which for dropout is the mask, and erase it."""
    build = Builder(node)
    if request.method == "dropout":
        _substitute_dropout(build, node, drawn, _dropout_scale(node, request))
    elif is_in_place(node):
        node.replace_all_uses_with(build.call(aten.copy_.default, node.args[0], drawn))
    else:
        node.replace_all_uses_with(build.conform(drawn, example(node)))
    node.graph.erase_node(node)


def substitute_constant_dropout(node: Node) -> bool:
    """Replace a dropout that draws nothing, and say whether this is one."""
    given = arguments(node)
    on_cpu = example(given["input"]).device.type == "cpu"
    drops_all = given["p"] == 1 and not (on_cpu and _is_native(node))
    keeps_all = given["train"] is False
    if not (keeps_all or drops_all):
        return False
    build, mask = Builder(node), example(node)[1]
    constant = build.call(
        aten.full.default, list(mask.shape), keeps_all, dtype=torch.bool, device=mask.device
    )
    _substitute_dropout(build, node, constant, 1.0)
    node.graph.erase_node(node)
    return True


def _is_native(node: Node) -> bool:
    """Tracing turns F.dropout into native_dropout, which eager does only on a GPU."""
    return written_as(node) in (None, "native_dropout")


def _dropout_scale(node: Node, request: Request) -> float:
    keep, dtype = 1 - request.reals[0], working_dtype(request.dtype)
    if keep == 0:
        return 0.0
    if request.device.type != "cpu":
        return rounded(1 / rounded(keep, dtype), dtype)
    return 1 / keep if _is_native(node) else cpu_dropout_scale(keep, request.dtype)


def _substitute_dropout(build: Builder, node: Node, mask: Node, scale: float) -> None:
    source = arguments(node)["input"]
    factor = mask
    if example(source).is_floating_point():
        dtype = working_dtype(example(source).dtype)
        source = build.convert(source, dtype)
        factor = build.call(aten.mul.Tensor, build.convert(mask, dtype), scale)
    kept = build.call(aten.mul.Tensor, source, factor)
    results = tuple(map(build.conform, (kept, mask), example(node)))
    for user in list(node.users):
        if user.target is operator.getitem:
            user.replace_all_uses_with(results[user.args[1]])  # type: ignore[index]
            node.graph.erase_node(user)
        else:
            user.args = torch.fx.map_arg(user.args, lambda arg: results if arg is node else arg)
    if results[1].target is CONVERT:  # Backward converts the mask to floats: skip the bools.
        for user in [user for user in results[1].users if user.target is CONVERT]:
            user.replace_input_with(results[1], mask)
