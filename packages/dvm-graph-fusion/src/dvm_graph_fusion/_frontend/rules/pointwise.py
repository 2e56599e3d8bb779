"""Elementwise ops and casts."""

import functools
import math
from typing import Any

import torch
from torch.fx import Node

from ..._ir.builder import Term
from ..._ir.dtypes import BOOL, FLOAT32
from ..._ir.errors import DeclinedError
from ..._ir.ops import OPS
from ..call import Call
from ..description import Description
from . import probes
from .operands import RefusedError, Takes, check_fits
from .registry import rule

_ON_BOOLS = {"add": "or", "mul": "and", "maximum": "or", "minimum": "and"}
_TABLE_OPS_TAKE = {
    **dict.fromkeys(("and", "or", "xor", "not"), Takes.BITS),
    "silu": Takes.FLOATS,
    "pow": Takes.NUMBERS,
}


def _apply(op: str, first: Term, *others: Term) -> Term:
    if first.dtype is BOOL and OPS[op].result is None and op not in ("and", "or", "xor", "not"):
        if op not in _ON_BOOLS:
            raise RefusedError(f"{op} in bool")
        op = _ON_BOOLS[op]
    return first.apply(op, *others)


def _promoted(call: Call, operand: Any, is_scale: bool = False) -> Term:
    """A number, or a tensor of one, does not raise the result's dtype, and may be rounded to it."""
    value = call.builder.describe(operand) if isinstance(operand, Node) else operand
    is_tensor = isinstance(value, Description)
    if is_tensor and (value.shape or value.torch_dtype == call.result.torch_dtype):
        return call.get(operand)
    if call.target.eager.rounds_numbers:
        return call.get(operand, exact=not is_scale)
    return call.get(operand, exact=is_tensor and not value.is_host_number(call.target.device))


def _is_moderate(operand: Any) -> bool:
    """A constant whose reciprocal is a normal float32."""
    return type(operand) in (int, float) and 2**-126 < abs(operand) < 2**126


def _gives_the_first_zero(call: Call) -> bool:
    """Of two zeros, the CPU machine's maximum and minimum give the second."""
    return call.target.eager.is_probed and probes.maximum_gives_the_first_zero()


def table_op(op: str, call: Call, *operands: Any) -> Term:
    dtype = call.common_dtype(*operands) if OPS[op].result else call.dtype
    if op in ("floor_div", "trunc_div", "remainder") and dtype.is_reduced:
        raise DeclinedError("eager rounds the steps of a 16-bit rounded division in its own way")
    if op == "abs" and dtype is BOOL and call.target.eager.takes_abs_of_bool:
        return call.get(*operands)
    if op == "div" and call.target.eager.multiplies_by_reciprocals and _is_moderate(operands[1]):
        op, operands = "mul", (operands[0], 1 / operands[1])
    if op in ("mul", "div"):
        return _apply(op, _promoted(call, operands[0]), _promoted(call, operands[1], is_scale=True))
    if op in ("maximum", "minimum") and _gives_the_first_zero(call):
        operands = operands[::-1]
    return _apply(op, *(call.get(x, dtype, OPS[op].discontinuous) for x in operands))


for _op in OPS.values():
    rule(*_op.aten, takes=_TABLE_OPS_TAKE.get(_op.name, Takes.ANY))(
        functools.partial(table_op, _op.name)
    )


def _scaled(call: Call, term: Term, factor: Any) -> Term:
    number = call.builder.describe(factor) if isinstance(factor, Node) else factor
    if isinstance(number, bool) and call.dtype is not BOOL:
        raise RefusedError("a factor that is a bool")
    if isinstance(number, float | torch.SymFloat) and not call.dtype.is_floating:
        raise RefusedError("a float factor for integers")
    if not isinstance(factor, Node) and factor == 1:
        return term
    return _apply("mul", term, call.get(factor))


@rule("add.Tensor", "add.Scalar")
def add(call: Call, a: Any, b: Any, alpha: Any = 1) -> Term:
    return _apply("add", _promoted(call, a), _scaled(call, _promoted(call, b), alpha))


@rule("sub.Tensor", "sub.Scalar", takes=Takes.NUMBERS)
def sub(call: Call, a: Any, b: Any, alpha: Any = 1) -> Term:
    if type(alpha) is int and alpha == 0:  # Eager negates it, which leaves this zero positive.
        return add(call, a, b, alpha)
    return _apply("sub", _promoted(call, a), _scaled(call, _promoted(call, b), alpha))


@rule("rsub.Tensor", "rsub.Scalar", takes=Takes.NUMBERS)
def rsub(call: Call, a: Any, b: Any, alpha: Any = 1) -> Term:
    return sub(call, b, a, alpha)


@rule("div.Tensor_mode", "div.Scalar_mode")
def div(call: Call, a: Any, b: Any, rounding_mode: str | None = None) -> Term:
    return table_op(f"{rounding_mode}_div" if rounding_mode else "div", call, a, b)


@rule("pow.Tensor_Scalar")
def pow_by_number(call: Call, base: Node, exponent: Any) -> Term:
    x = call.get(base)
    if not call.dtype.is_floating and (
        call.dtype is BOOL or isinstance(exponent, Node) or exponent < 0
    ):
        raise RefusedError("an integer power")
    # The same special cases as eager, which differ from pow() at infinities.
    match exponent:
        case 1:
            return x
        case 2:
            return x * x
        case 3:
            return x * x * x
        case 0.5 | -0.5 | -1:
            return x.apply({0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}[exponent])
        case -2:
            return (x * x).apply("reciprocal")
    return x.apply("pow", call.get(exponent, exact=call.dtype.is_reduced))


@rule("addcmul.default", takes=Takes.NUMBERS)
def addcmul(call: Call, a: Node, b: Node, c: Node, value: Any = 1) -> Term:
    return _apply("add", call.get(a), _apply("mul", _scaled(call, call.get(b), value), call.get(c)))


@rule("addcdiv.default", takes=Takes.FLOATS)
def addcdiv(call: Call, a: Node, b: Node, c: Node, value: Any = 1) -> Term:
    return call.get(a) + _scaled(call, call.get(b), value) / call.get(c)


@rule("prims.fma.default")
def multiply_add(call: Call, a: Any, b: Any, c: Any) -> Term:
    product = call.common_dtype(a, b)
    if not product.is_integer:
        return call.get(a) * call.get(b) + call.get(c)
    wrapped = (call.get(a, product) * call.get(b, product)).to(product)
    return wrapped.to(call.dtype.computed_in) + call.get(c)


@rule("lerp.Scalar", "lerp.Tensor", takes=Takes.ONE_FLOAT)
def lerp(call: Call, start: Node, end: Node, weight: Any) -> Term:
    low, high, share = call.get(start), call.get(end), call.get(weight)
    # Starting from the nearer end is exact at both.
    if not isinstance(weight, Node):
        return (
            low + (high - low) * share if abs(weight) < 0.5 else high + (high - low) * (weight - 1)
        )
    is_near = share.apply("abs").apply("lt", 0.5)
    step = (high - low) * is_near.apply("where", share, share - 1)
    return is_near.apply("where", low, high) + step


@rule("clamp.default", "clamp.Tensor", "clamp_min.default", "clamp_min.Tensor", takes=Takes.NUMBERS)
def clamp(call: Call, x: Node, min: Any = None, max: Any = None) -> Term:
    term = call.get(x)
    for op, bound in (("maximum", min), ("minimum", max)):
        if bound is not None:
            limit = call.rounded(bound)
            keeps_zeros = call.target.eager.clamp_keeps_zeros and not limit.shape
            if keeps_zeros or _gives_the_first_zero(call):
                term = _apply(op, limit, term)
            else:
                term = _apply(op, term, limit)
    return term


@rule("clamp_max.default", "clamp_max.Tensor", takes=Takes.NUMBERS)
def clamp_max(call: Call, x: Node, max: Any) -> Term:
    return clamp(call, x, None, max)


def _condition(call: Call, mask: Node) -> Term:
    if call.dtype_of(mask) is not BOOL:
        raise RefusedError("a condition that is not bool")
    return call.get(mask, BOOL)


@rule("where.self")
def where(call: Call, condition: Node, a: Node, b: Node) -> Term:
    return _condition(call, condition).apply("where", call.get(a), call.get(b))


@rule("masked_fill.Scalar", "masked_fill.Tensor")
def masked_fill(call: Call, x: Node, mask: Node, value: Any) -> Term:
    if isinstance(value, Node):
        check_fits(call.builder.describe(value), call.dtype)
    return _condition(call, mask).apply("where", call.rounded(value), call.get(x))


def _logical(op: str, call: Call, first: Node, *others: Node) -> Term:
    return call.get(first, exact=True).apply(op, *(call.get(x, exact=True) for x in others))


for _name in ("and", "or", "xor", "not"):
    rule(f"logical_{_name}.default")(functools.partial(_logical, _name))


def _exact_float(call: Call, x: Node) -> Term:
    term = call.get(x, call.dtype_of(x), exact=True)
    return term if term.dtype.is_floating else term.to(FLOAT32)


@rule("isfinite.default")
def isfinite(call: Call, x: Node) -> Term:
    return _exact_float(call, x).apply("abs").apply("lt", math.inf)


@rule("isinf.default")
def isinf(call: Call, x: Node) -> Term:
    return _exact_float(call, x).apply("abs").apply("eq", math.inf)


@rule("isposinf.default")
def isposinf(call: Call, x: Node) -> Term:
    return _exact_float(call, x).apply("eq", math.inf)


@rule("isneginf.default")
def isneginf(call: Call, x: Node) -> Term:
    return _exact_float(call, x).apply("eq", -math.inf)


@rule("signbit.default")
def signbit(call: Call, x: Node) -> Term:
    return call.builder.apply("copysign", 1, _exact_float(call, x)).apply("lt", 0)


@rule("isnan.default")
def isnan(call: Call, x: Node) -> Term:
    return _exact_float(call, x).apply("ne", _exact_float(call, x))


@rule("sign.default", "sgn.default")
def sign(call: Call, x: Node) -> Term:
    term = call.get(x, exact=True)
    if term.dtype is BOOL:
        return term
    return term.apply("gt", 0).to(term.dtype) - term.apply("lt", 0).to(term.dtype)


@rule("native_dropout_backward.default")
def dropout_backward(call: Call, grad: Node, mask: Node, scale: Any) -> Term:
    if not call.dtype_of(grad).is_floating:
        raise RefusedError("an operand that is not a float")
    return call.get(grad) * _condition(call, mask).to(call.dtype.computed_in) * call.get(scale)


@rule("_to_copy.default", "prims.convert_element_type.default", moves=True)
def cast(call: Call, x: Node, dtype: Any = None, **options: Any) -> Term:
    """An explicit cast rounds on both sides, exactly as eager does."""
    if options.get("pin_memory") or call.builder.describe(x).device != call.target.device:
        raise DeclinedError("a copy to other memory")
    return call.get(x, exact=True).to(call.dtype)


@rule("copy.default", moves=True)
def copy(call: Call, target: Node, source: Node, non_blocking: bool = False) -> Term:
    return cast(call, source)
