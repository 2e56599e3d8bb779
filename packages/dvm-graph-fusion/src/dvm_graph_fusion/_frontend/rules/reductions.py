"""Reductions, softmax and the loss that follows it."""

import functools
import math
from typing import Any

from torch.fx import Node

from ..._ir.builder import EXACT_FLOAT_INTEGERS, Term
from ..._ir.dtypes import BOOL, FLOAT16, FLOAT32, INT64, DType, dtype_named
from ..._ir.errors import DeclinedError
from ..call import Call, dims_of
from ..effects import op_name, producer
from .moments import scaled_moments
from .operands import RefusedError, Takes
from .registry import rule

_REDUCE_NONE, _REDUCE_MEAN = 0, 1


def _cast_first(call: Call, x: Node) -> Term:
    """With ``dtype=``, eager casts the operand before it reduces."""
    return call.get(x, exact=call.dtype_of(x) != call.dtype)


@rule("sum.default", "sum.dim_IntList")
def sum_(call: Call, x: Node, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Term:
    term = _cast_first(call, x)
    if term.dtype.is_integer:  # A register holds the whole sum, which the cast then wraps.
        return term.to(INT64).reduce("sum", dims_of(term, dim)).to(term.dtype)
    return term.reduce("amax" if term.dtype is BOOL else "sum", dims_of(term, dim))


@rule("prims.sum.default")
def prims_sum(call: Call, x: Node, dims: Any, output_dtype: Any = None) -> Term:
    return sum_(call, x, dims) if dims else _cast_first(call, x)


@rule("mean.default", "mean.dim")
def mean(call: Call, x: Node, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Term:
    """It is rounded at once, as in eager, so that a constant 16-bit row less its mean is zero."""
    term = call.get(x)
    return term.mean(dims_of(term, dim)).to(call.dtype)


def _extremum(op: str, call: Call, x: Node, dim: Any = None, keepdim: bool = False) -> Term:
    term = call.get(x, exact=call.dtype is BOOL)
    return term.reduce(op, dims_of(term, dim))


def _truth(op: str, call: Call, x: Node, dim: Any = None, keepdim: bool = False) -> Term:
    """The result for uint8 is uint8, and still only 0 or 1."""
    term = call.get(x, BOOL, exact=True)
    if dim is None or isinstance(dim, int) or dim:
        term = term.reduce(op, dims_of(term, dim))
    return term.to(call.dtype)


for _op, _whole, _logical in (("amax", "max", "any"), ("amin", "min", "all")):
    rule(f"{_op}.default", f"{_whole}.default")(functools.partial(_extremum, _op))
    rule(*(f"{_logical}.{name}" for name in ("default", "dim", "dims")))(
        functools.partial(_truth, _op)
    )


def _spread(
    call: Call, x: Node, dim: Any = None, correction: Any = None, keepdim: bool = False
) -> tuple[Term, Term, Term]:
    """The mean; and the variance of the values times a scale, and that scale."""
    term = call.get(x)
    dims = dims_of(term, dim)
    mean, squares, scale = scaled_moments(term, dims, call.target.eager.varies_in_float64)
    freedom = term.count(dims) - call.get(1 if correction is None else correction)
    return mean, squares / freedom.apply("maximum", 0), scale


@rule("var_mean.correction", takes=Takes.FLOATS)
def var_mean(call: Call, *args: Any, **kwargs: Any) -> tuple[Term, Term]:
    mean, variance, scale = _spread(call, *args, **kwargs)
    return variance / scale / scale, mean


@rule("var.correction", takes=Takes.FLOATS)
def var(call: Call, *args: Any, **kwargs: Any) -> Term:
    return var_mean(call, *args, **kwargs)[0]


@rule("std.correction", takes=Takes.FLOATS)
def std(call: Call, *args: Any, **kwargs: Any) -> Term:
    _, variance, scale = _spread(call, *args, **kwargs)
    return variance.apply("sqrt") / scale


@rule("sqrt.default")
def sqrt(call: Call, x: Node) -> Term:
    """Inductor has turned ``std`` into the root of a variance, which overflows long before it."""
    variance = producer(x)
    was_std = str(call.node.meta.get("original_aten")).startswith(("aten.std.", "aten.std_mean."))
    if was_std and op_name(variance) in ("aten.var.correction", "aten.var_mean.correction"):
        return std(call, *variance.args, **variance.kwargs)
    return call.get(x).apply("sqrt")


@rule("linalg_vector_norm.default", takes=Takes.FLOATS)
def vector_norm(
    call: Call, x: Node, ord: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Term:
    term = call.get(x)
    dims = dims_of(term, dim)
    if ord == 1 or (ord == 2 and term.reduce("sum", dims) is term):
        return term.apply("abs").reduce("sum", dims)
    if ord == 2:
        return (term * term).reduce("sum", dims).apply("sqrt")
    raise DeclinedError("a norm other than 1 or 2")


def _check_softmax_dtypes(call: Call, result: DType, operand: DType, widens: bool) -> None:
    if widens and not (
        call.target.eager.widens_softmax and (operand, result) == (FLOAT16, FLOAT32)
    ):
        raise RefusedError(f"a softmax from {operand} to {result}")


def _softmax_parts(term: Term, dim: int) -> tuple[Term, Term, Term]:
    """The peak, each value less the peak, and the sum of their exponentials."""
    dims = dims_of(term, dim)
    peak = term.reduce("amax", dims)
    return peak, term - peak, (term - peak).apply("exp").reduce("sum", dims)


@rule("prims.prepare_softmax_online.default")
def prepare_softmax(call: Call, x: Node, dim: int) -> tuple[Term, Term]:
    peak, _, total = _softmax_parts(call.get(x), dim)
    return peak, total


@rule("_softmax.default", takes=Takes.FLOATS)
def softmax(call: Call, x: Node, dim: int, half_to_float: bool) -> Term:
    _check_softmax_dtypes(call, call.dtype, call.dtype_of(x), half_to_float)
    _, shifted, total = _softmax_parts(call.get(x), dim)
    return shifted.apply("exp") * total.apply("reciprocal")


@rule("_safe_softmax.default")
def safe_softmax(call: Call, x: Node, dim: int, dtype: Any = None) -> Term:
    if not call.dtype.is_floating:
        raise RefusedError(f"a softmax in {call.dtype}")
    return safe_weights(_cast_first(call, x), dim)


def safe_weights(scores: Term, dim: int) -> Term:
    """A row that is all minus infinity gives zeros."""
    peak, shifted, total = _softmax_parts(scores, dim)
    weights = shifted.apply("exp") * total.apply("reciprocal")
    return peak.apply("eq", -math.inf).apply("where", 0, weights)


@rule("_log_softmax.default", takes=Takes.FLOATS)
def log_softmax(call: Call, x: Node, dim: int, half_to_float: bool) -> Term:
    _check_softmax_dtypes(call, call.dtype, call.dtype_of(x), half_to_float)
    _, shifted, total = _softmax_parts(call.get(x), dim)
    return shifted - total.apply("log")


@rule("_softmax_backward_data.default", takes=Takes.ONE_FLOAT)
def softmax_backward(call: Call, grad: Node, output: Node, dim: int, input_dtype: Any) -> Term:
    wide, narrow = call.dtype_of(grad), dtype_named(input_dtype)
    _check_softmax_dtypes(call, wide, narrow, wide is not narrow)
    dy, y = call.get(grad), call.get(output)
    total = (dy * y).reduce("sum", dims_of(y, dim))
    if call.target.eager.distributes_softmax_backward:
        return dy * y - y * total
    return (dy - total) * y


@rule("_log_softmax_backward_data.default", takes=Takes.ONE_FLOAT)
def log_softmax_backward(call: Call, grad: Node, output: Node, dim: int, input_dtype: Any) -> Term:
    wide, narrow = call.dtype_of(grad), dtype_named(input_dtype)
    _check_softmax_dtypes(call, wide, narrow, wide is not narrow)
    dy, y = call.get(grad), call.get(output)
    return dy - y.apply("exp") * dy.reduce("sum", dims_of(y, dim))


def _targets(call: Call, x: Node, target: Node, weight: Any, ignored: Any) -> tuple[Term, Term]:
    """For each row, whether it counts; and for each score, whether it is its row's target."""
    shape = call.builder.describe(x).shape
    if weight is not None or len(shape) != 2 or type(shape[1]) is not int:
        raise DeclinedError("a loss with class weights, without a batch, or with dynamic classes")
    if shape[1] > EXACT_FLOAT_INTEGERS or call.dtype_of(target) is not INT64:
        raise DeclinedError("too many classes, or targets that are not int64")
    labels = call.get(target, INT64).reshape((call.builder.size(shape[0]), 1))
    counts = labels.apply("ne", call.get(ignored, INT64))
    label = counts.apply("where", labels, 0).apply("checked_index", shape[1]).to(FLOAT32)
    classes = call.builder.range(0, shape[1], 1)
    return counts, classes.apply("eq", counts.apply("where", label, -1))


@rule("nll_loss_forward.default", takes=Takes.ONE_FLOAT)
def nll_loss(
    call: Call, x: Node, target: Node, weight: Any, reduction: int, ignore_index: Any
) -> tuple[Term, Term]:
    counts, is_target = _targets(call, x, target, weight, ignore_index)
    losses = 0 - is_target.apply("where", call.get(x), 0).reduce("sum", [1])
    if reduction == _REDUCE_NONE:
        return losses, call.get(0)
    total, count = losses.reduce("sum", [0]), counts.to(FLOAT32).reduce("sum", [0])
    return total / count if reduction == _REDUCE_MEAN else total, count


@rule("nll_loss_backward.default", takes=Takes.ONE_FLOAT)
def nll_loss_backward(
    call: Call,
    grad: Node,
    x: Node,
    target: Node,
    weight: Any,
    reduction: int,
    ignore_index: Any,
    total_weight: Node,
) -> Term:
    counts, is_target = _targets(call, x, target, weight, ignore_index)
    dy = call.get(grad)
    if reduction == _REDUCE_NONE:
        dy = dy.reshape(counts.shape)
    elif reduction == _REDUCE_MEAN:
        dy = dy / call.get(total_weight)
    return is_target.apply("where", dy.apply("neg"), 0)
