"""Tensors that are made from numbers alone, and the triangles that such numbers mark out."""

import math
from fractions import Fraction
from typing import Any

import torch
from torch.fx import Node

from ..._ir.builder import EXACT_FLOAT_INTEGERS, Term
from ..._ir.dtypes import INT64
from ..._ir.errors import DeclinedError
from ..._ir.reference import torch_dtype
from ..._ir.sizes import Size
from ..call import Call
from .operands import RefusedError, check_fits
from .registry import Role, rule


@rule("scalar_tensor.default", role=Role.CONSTANT)
def scalar_tensor(call: Call, value: Any, **options: Any) -> Term:
    _check_options(options)
    return call.rounded(value)


@rule("full.default", "full_like.default", "fill.Scalar", role=Role.CONSTANT)
def full(call: Call, like: Any, value: Any, **options: Any) -> Term:
    return scalar_tensor(call, value, **options)


@rule("zeros.default", "zeros_like.default", "new_zeros.default", role=Role.CONSTANT)
def zeros(call: Call, *like: Any, **options: Any) -> Term:
    return scalar_tensor(call, 0, **options)


@rule("ones.default", "ones_like.default", "new_ones.default", role=Role.CONSTANT)
def ones(call: Call, *like: Any, **options: Any) -> Term:
    return scalar_tensor(call, 1, **options)


@rule("new_full.default", role=Role.CONSTANT)
def new_full(call: Call, like: Node, shape: Any, value: Any, **options: Any) -> Term:
    return scalar_tensor(call, value, **options)


@rule("eye.default", "eye.m", role=Role.CONSTANT)
def eye(call: Call, *sizes: Any, **options: Any) -> Term:
    _check_options(options)
    return _beyond_diagonal(call, "eq", 0).to(call.dtype)


@rule("arange.default", role=Role.CONSTANT)
def arange(call: Call, end: Any, **options: Any) -> Term:
    return arange_from(call, 0, end, **options)


@rule("arange.start", "arange.start_step", role=Role.CONSTANT)
def arange_from(call: Call, start: Any, end: Any, step: Any = 1, **options: Any) -> Term:
    _check_options(options)
    if not (call.dtype.is_floating or call.dtype.is_integer):
        raise RefusedError(f"a range in {call.dtype}")
    numbers = [call.builder.describe(n) if isinstance(n, Node) else n for n in (start, end, step)]
    are_whole = all(isinstance(number, int | torch.SymInt) for number in numbers)
    if call.dtype.is_integer and not are_whole:
        raise DeclinedError("a range of integers that is given by floats")
    if call.dtype.is_floating and _is_exact(call, numbers[0], numbers[2]):
        steps = call.builder.range(0, call.shape[0], 1).to(call.dtype.computed_in)
        return steps if (start, step) == (0, 1) else steps * step + start
    # Eager's rounding depends on its threads and vectors. Whole numbers have none up to 2^24.
    if call.dtype.is_reduced or not are_whole:
        raise DeclinedError("a range whose numbers are rounded")
    if call.dtype.is_floating and type(call.shape[0]) is int:
        raise DeclinedError("a range whose numbers are rounded")
    return _whole_range(call, start, step)


@rule("prims.iota.default", role=Role.CONSTANT)
def iota(call: Call, count: Any, *, start: Any, step: Any, **options: Any) -> Term:
    return _whole_range(call, start, step)


@rule("tril.default")
def tril(call: Call, x: Node, diagonal: Any = 0) -> Term:
    return _beyond_diagonal(call, "le", diagonal).apply("where", call.get(x), 0)


@rule("triu.default")
def triu(call: Call, x: Node, diagonal: Any = 0) -> Term:
    return _beyond_diagonal(call, "ge", diagonal).apply("where", call.get(x), 0)


def _check_options(options: dict[str, Any]) -> None:
    if options.get("pin_memory"):
        raise DeclinedError("pinned memory")


def _is_exact(call: Call, start: Any, step: Any) -> bool:
    """Whether the result's dtype holds every number of a range, and each on the way to them."""
    (count,) = call.shape
    if type(count) is not int or not all(isinstance(n, int | float) for n in (start, step)):
        return False
    if count > EXACT_FLOAT_INTEGERS or (start == 0 and math.copysign(1, start) < 0):
        return False
    limits = torch.finfo(torch_dtype(call.dtype))
    unit = Fraction(1, max(Fraction(start).denominator, Fraction(step).denominator))
    largest = abs(Fraction(start)) + (count - 1) * abs(Fraction(step))
    return unit >= limits.tiny and largest / unit <= 2 / limits.eps


def _whole_range(call: Call, start: Any, step: Any) -> Term:
    builder, (count,) = call.builder, call.shape
    first, stride = builder.size(start), builder.size(step)
    if type(first) is int and type(stride) is int and type(count) is int:
        check_fits(first + (count - 1) * stride, call.dtype)
        if count == 1:
            return builder.constant(first, call.dtype, call.shape)
        if abs(first) + count * abs(stride) <= EXACT_FLOAT_INTEGERS:
            return builder.range(first, count, stride).to(call.dtype)
    steps = builder.positions(count)
    if stride != 1:
        steps = steps * call.get(step, INT64)
    return (steps + call.get(start, INT64)).to(call.dtype)


def _beyond_diagonal(call: Call, comparison: str, diagonal: Any) -> Term:
    """Compares each element's column with that of the diagonal in its row."""
    builder = call.builder
    height, width = call.shape[-2:]
    reach: Size = height + width + (abs(diagonal) if type(diagonal) is int else 0)
    if type(diagonal) is int and type(reach) is int and reach <= EXACT_FLOAT_INTEGERS:
        rows, columns = builder.range(diagonal, height, 1), builder.range(0, width, 1)
    elif type(diagonal) is int and abs(diagonal) > 2**62:
        raise DeclinedError("a diagonal whose places overflow")
    else:
        rows = builder.positions(height) + call.get(diagonal, INT64)
        columns = builder.positions(width)
    return columns.apply(comparison, rows.reshape((height, 1)))
