"""Reads arithmetic with constants as ``x * scale + shift``, and follows channels through views."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._weights.recipes import Recipe, derive
from .frozen_graph import FrozenGraph, value_of

aten = torch.ops.aten

CASTS = (torch.ops.prims.convert_element_type.default, aten._to_copy.default)
RESHAPES = (
    aten.reshape.default,
    aten.unsqueeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.expand.default,
    aten.clone.default,
)
ARITHMETIC = {
    overload: name
    for name in ("add", "sub", "rsub", "mul", "div")
    for overload in (getattr(aten, name).Tensor, getattr(aten, name).Scalar)
}


class Step(NamedTuple):
    """``x * constant``, ``x / constant``, or for "add", ``gain * x + weight * constant``."""

    kind: str
    constant: Recipe | float
    gain: float = 1
    weight: float = 1


class Operation(NamedTuple):
    """A node that applies a step to ``data``."""

    step: Step
    data: Node
    axes: tuple[int, ...]
    """The axes along which the constant varies."""


def as_operation(frozen: FrozenGraph, node: Node) -> Operation | None:
    if node.target is aten.neg.default and isinstance(node.args[0], Node):
        return Operation(Step("mul", -1), node.args[0], ())
    name = ARITHMETIC.get(node.target)
    if name is None:
        return None
    first, second, *rest = node.args
    alpha: Any = rest[0] if rest else node.kwargs.get("alpha", 1)
    if name == "rsub":
        name, first, second = "sub", second, first
    data_is_first = isinstance(first, Node) and first not in frozen.recipes
    data, constant = (first, second) if data_is_first else (second, first)
    if not isinstance(data, Node) or data in frozen.recipes or not isinstance(alpha, int | float):
        return None
    if not (_is_float(data) and _is_float(node) and same_shape(value_of(data), value_of(node))):
        return None

    operand: Recipe | float
    if isinstance(constant, int | float):
        operand, axes = constant, ()
    elif isinstance(constant, Node) and constant in frozen.recipes:
        sizes = value_of(constant).shape
        missing = value_of(data).dim() - len(sizes)
        operand = frozen.recipes[constant]
        axes = tuple(missing + axis for axis, size in enumerate(sizes) if size != 1)
    else:
        return None

    if name in ("add", "sub"):
        factor = alpha if name == "add" else -alpha
        gain, weight = (1, factor) if data_is_first else (factor, 1)
        return Operation(Step("add", operand, gain, weight), data, axes)
    return Operation(Step(name, operand), data, axes) if name == "mul" or data_is_first else None


def compose(
    steps: Sequence[Step], width: int, device: torch.device
) -> tuple[Recipe | None, Recipe | None]:
    """The steps as one scale and one shift per channel, each None where there is none."""
    both = derive(_scale_and_shift, tuple(steps), width, device)
    scales = any(step.gain != 1 if step.kind == "add" else step.constant != 1 for step in steps)
    shifts = any(step.kind == "add" for step in steps)
    return (
        derive(operator.getitem, both, 0) if scales else None,
        derive(operator.getitem, both, 1) if shifts else None,
    )


def _scale_and_shift(
    steps: Sequence[Step], width: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    scale = torch.ones(width, dtype=torch.float64, device=device)
    shift = torch.zeros_like(scale)
    for kind, constant, gain, weight in steps:
        operand = torch.as_tensor(constant, dtype=torch.float64, device=device).reshape(-1)
        if kind == "add":
            scale, shift = scale * gain, shift * gain + operand * weight
        elif kind == "mul":
            scale, shift = scale * operand, shift * operand
        else:
            scale, shift = scale / operand, shift / operand
    return scale, shift


def is_float_cast(node: Node) -> bool:
    """Whether the node changes one floating-point dtype to another, or the same, and no more."""
    if node.target not in CASTS or set(node.kwargs) - {"dtype"}:
        return False
    return _is_float(node) and _is_float(node.args[0])


def holds_every_value_of(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return wide == narrow or (wide.itemsize > narrow.itemsize and wide.is_floating_point)


def is_rearrangement(node: Node) -> bool:
    """Whether the node's elements are those of its first input, once each."""
    if node.target is aten.expand.default:
        return same_shape(value_of(node), value_of(node.args[0]))
    return node.target in RESHAPES or node.target is aten.permute.default


def carry_axis(node: Any, axis: int, *, may_split: bool = False) -> int | None:
    """Where a rearrangement puts an axis. One that is split is carried by its outermost part."""
    before, after = value_of(node.args[0]).shape, value_of(node).shape
    if node.target is aten.permute.default:
        return [dim % len(before) for dim in node.args[1]].index(axis)
    for candidate, size in enumerate(after):
        if not isinstance(size, int) or not isinstance(before[axis], int):
            continue
        is_part = may_split and size > 1 and before[axis] % size == 0
        starts_there = math.prod(after[:candidate]) == math.prod(before[:axis])
        if (is_part or size == before[axis]) and statically_known_true(starts_there):
            return candidate
    return None


def same_shape(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.dim() == second.dim() and all(
        statically_known_true(a == b) for a, b in zip(first.shape, second.shape, strict=True)
    )


def _is_float(node: Any) -> bool:
    value = value_of(node)
    return isinstance(value, torch.Tensor) and value.is_floating_point()
