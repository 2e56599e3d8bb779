"""Elementwise functions that are short formulas of table ops."""

import functools
import math
from typing import Any

import torch
from torch.fx import Node

from ..._ir.builder import Term
from ..._ir.dtypes import FLOAT32
from ..._ir.errors import DeclinedError
from ..call import Call
from . import probes
from .operands import RefusedError, Takes, known
from .pointwise import signbit, table_op
from .registry import rule


def _is_nan(x: Term) -> Term:
    return x.apply("ne", x)


@rule("nan_to_num.default")
def nan_to_num(
    call: Call, x: Node, nan: Any = None, posinf: Any = None, neginf: Any = None
) -> Term:
    term = result = call.rounded(x)
    if not call.dtype.is_floating:
        return term
    largest = torch.finfo(call.result.torch_dtype).max
    for is_replaced, given, default in (
        (_is_nan(term), nan, 0),
        (term.apply("eq", math.inf), posinf, largest),
        (term.apply("eq", -math.inf), neginf, -largest),
    ):
        result = is_replaced.apply(
            "where", call.rounded(default if given is None else given), result
        )
    return result


def _ignoring_nan(op: str, call: Call, a: Node, b: Node) -> Term:
    extreme = table_op(op, call, a, b)
    if not call.dtype.is_floating:
        return extreme
    first, second = call.get(a), call.get(b)
    return _is_nan(first).apply("where", second, _is_nan(second).apply("where", first, extreme))


rule("fmax.default")(functools.partial(_ignoring_nan, "maximum"))
rule("fmin.default")(functools.partial(_ignoring_nan, "minimum"))


@rule("frac.default", takes=Takes.FLOATS)
def frac(call: Call, x: Node) -> Term:
    return call.rounded(x) - call.rounded(x).apply("trunc")


@rule("round.decimals", takes=Takes.FLOATS)
def round_to_decimals(call: Call, x: Node, decimals: int) -> Term:
    term = call.rounded(x)
    if known(decimals) == 0:
        return term.apply("round")
    if call.dtype.is_reduced or abs(decimals) > 22:  # A larger power of ten is not exact.
        raise DeclinedError("decimals of a 16-bit value, or very many, which eager rounds in steps")
    power = 10.0 ** abs(decimals)
    if decimals < 0:
        return (term / power).apply("round") * power
    return (term * power).apply("round") / power


@rule("heaviside.default")
def heaviside(call: Call, x: Node, values: Node) -> Term:
    if call.dtype_of(x) is not call.dtype_of(values):
        raise RefusedError("operands of different dtypes")
    term = call.rounded(x)
    return term.apply("eq", 0).apply("where", call.get(values), term.apply("gt", 0).to(term.dtype))


@rule("angle.default")
def angle(call: Call, x: Node) -> Term:
    if call.dtype.is_reduced:
        raise RefusedError("an angle in 16 bits")
    term = call.rounded(x)
    is_negative = term.apply("lt", 0)
    if probes.negative_zero_has_an_angle():
        if not call.target.eager.is_probed:
            raise RefusedError("an angle in a version of torch whose CPU gives -0.0 one")
        is_negative = signbit(call, x)
    return _is_nan(term).apply("where", term, is_negative.to(term.dtype) * math.pi)


@rule("deg2rad.default")
def to_radians(call: Call, x: Node) -> Term:
    return call.get(x) * (math.pi / 180)


@rule("rad2deg.default")
def to_degrees(call: Call, x: Node) -> Term:
    return call.get(x) * (180 / math.pi)


@rule("sinc.default")
def sinc(call: Call, x: Node) -> Term:
    radians = call.get(x) * math.pi
    return radians.apply("eq", 0).apply("where", 1, radians.apply("sin") / radians)


@rule("hypot.default", takes=Takes.FLOATS)
def hypot(call: Call, a: Node, b: Node) -> Term:
    """Very long and very short sides are scaled by a power of two, to keep squares in range."""
    x, y = call.get(a).apply("abs"), call.get(b).apply("abs")
    bound, power = (2.0**50, 2.0**100) if x.dtype is FLOAT32 else (2.0**400, 2.0**700)
    longer = x.apply("maximum", y)
    scale = longer.apply("lt", 1 / bound).apply("where", power, call.get(1))
    scale = longer.apply("gt", bound).apply("where", 1 / power, scale)
    length = ((x * scale) * (x * scale) + (y * scale) * (y * scale)).apply("sqrt") / scale
    is_infinite = x.apply("eq", math.inf).apply("or", y.apply("eq", math.inf))
    return is_infinite.apply("where", math.inf, length)  # even if the other side is NaN


def _times_log(log: str, call: Call, a: Any, b: Any) -> Term:
    """Zero times any logarithm is zero, unless its operand was NaN."""
    x, y = call.rounded(a), call.rounded(b)
    is_zero = x.apply("eq", 0).apply("and", y.apply("eq", y))
    return is_zero.apply("where", 0, x * y.apply(log))


rule("xlogy.Tensor", "xlogy.Scalar_Self", "xlogy.Scalar_Other")(
    functools.partial(_times_log, "log")
)
rule("special_xlog1py.default", "special_xlog1py.self_scalar", "special_xlog1py.other_scalar")(
    functools.partial(_times_log, "log1p")
)


@rule("special_entr.default")
def entropy(call: Call, x: Node) -> Term:
    term = call.rounded(x)
    inside = term.apply("eq", 0).apply("where", 0, term.apply("neg") * term.apply("log"))
    return term.apply("lt", 0).apply("where", -math.inf, inside)


def _larger_and_gap(call: Call, a: Node, b: Node) -> tuple[Term, Term]:
    """The gap is the smaller less the larger. Between equal infinities it is zero."""
    x, y = call.get(a), call.get(b)
    gap = x.apply("eq", y).apply("where", 0, (x - y).apply("abs").apply("neg"))
    return x.apply("maximum", y), gap


@rule("logaddexp.default", takes=Takes.FLOATS)
def logaddexp(call: Call, a: Node, b: Node) -> Term:
    larger, gap = _larger_and_gap(call, a, b)
    return larger + gap.apply("exp").apply("log1p")


@rule("logaddexp2.default", takes=Takes.FLOATS)
def logaddexp2(call: Call, a: Node, b: Node) -> Term:
    larger, gap = _larger_and_gap(call, a, b)
    return larger + gap.apply("exp2").apply("log1p") * (1 / math.log(2))


def _logit_bounds(call: Call, eps: Any) -> tuple[Term, Term] | None:
    if eps is None or known(eps) < 0:
        return None
    if eps > 0.5:
        raise DeclinedError("bounds that are out of order")
    if not call.target.eager.rounds_numbers:
        return call.get(eps), 1 - call.get(eps)
    low = call.rounded(eps)
    return low, (1 - low).to(call.dtype).to(low.dtype)


@rule("logit.default")
def logit(call: Call, x: Node, eps: Any = None) -> Term:
    term = call.rounded(x)
    if bounds := _logit_bounds(call, eps):
        term = term.apply("maximum", bounds[0]).apply("minimum", bounds[1])
    return (term / (1 - term)).apply("log")


@rule("logit_backward.default", takes=Takes.ONE_FLOAT)
def logit_backward(call: Call, grad: Node, x: Node, eps: Any = None) -> Term:
    term, bounds = call.rounded(x), _logit_bounds(call, eps)
    low, high = bounds or (0, 1)
    is_outside = term.apply("lt", low).apply("or", term.apply("gt", high))
    slope = call.get(grad) / (term * (1 - term))
    return is_outside.apply("where", 0 if bounds else math.nan, slope)
