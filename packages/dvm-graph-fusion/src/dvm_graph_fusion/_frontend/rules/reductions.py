"""Sums, products, moments, norms and softmax."""

import functools
import math
from typing import Any

import torch
from torch.fx import Node

from ..._ir.builder import Term
from ..._ir.dtypes import BOOL, FLOAT16, FLOAT32, INT64, DType, dtype_named
from ..._ir.reference import torch_dtype
from ..call import Call, dims_of
from ..effects import op_name, producer
from .long_rows import in_pieces
from .moments import scaled_moments
from .operands import RefusedError, Takes, known
from .registry import rule


def _cast_first(call: Call, x: Node) -> Term:
    """With ``dtype=``, eager casts the operand before it reduces."""
    return call.get(x, exact=call.dtype_of(x) != call.dtype)


@rule("sum.default", "sum.dim_IntList")
def sum_(call: Call, x: Node, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Term:
    term = _cast_first(call, x)
    if term.dtype.is_integer:  # A register holds the whole sum, which the cast then wraps.
        return term.to(INT64).reduce("sum", dims_of(term, dim)).to(term.dtype)
    return term.reduce("amax" if term.dtype is BOOL else "sum", dims_of(term, dim))


@rule("nansum.default")
def nansum(call: Call, x: Node, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Term:
    if not call.dtype_of(x).is_floating:
        return sum_(call, x, dim)
    if not call.dtype.is_floating:
        raise RefusedError(f"a sum of floats in {call.dtype}")
    term = _cast_first(call, x)
    return term.apply("eq", term).apply("where", term, 0).reduce("sum", dims_of(term, dim))


@rule("count_nonzero.default", "count_nonzero.dim_IntList")
def count_nonzero(call: Call, x: Node, dim: Any = None) -> Term:
    term = call.get(x, BOOL, exact=True).to(INT64)
    return term.reduce("sum", dims_of(term, dim))


@rule("prod.default", "prod.dim_int")
def prod(call: Call, x: Node, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Term:
    term = _cast_first(call, x)
    if term.dtype.is_integer:
        return term.to(INT64).reduce("prod", dims_of(term, dim)).to(term.dtype)
    return term.reduce("amin" if term.dtype is BOOL else "prod", dims_of(term, dim))


@rule("logsumexp.default")
def logsumexp(call: Call, x: Node, dim: Any, keepdim: bool = False) -> Term:
    term = call.get(x)
    if term.shape and not isinstance(dim, int) and not dim:
        raise RefusedError("an empty list of dims")
    dims = dims_of(term, dim)
    peak = term.reduce("amax", dims)
    shift = peak.apply("abs").apply("eq", math.inf).apply("where", 0, peak)
    return (term - shift).apply("exp").reduce("sum", dims).apply("log") + shift


@rule("prims.sum.default")
def prims_sum(call: Call, x: Node, dims: Any, output_dtype: Any = None) -> Term:
    return sum_(call, x, dims) if dims else _cast_first(call, x)


@rule("mean.default", "mean.dim")
def mean(call: Call, x: Node, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Term:
    """It is rounded at once, as in eager, so that a constant 16-bit row less its mean is zero."""
    term = call.get(x)
    return term.mean(dims_of(term, dim)).to(call.dtype)


def _truth(op: str, call: Call, x: Node, dim: Any = None, keepdim: bool = False) -> Term:
    """The result for uint8 is uint8, and still only 0 or 1."""
    term = call.get(x, BOOL, exact=True)
    if dim is None or isinstance(dim, int) or dim:
        term = term.reduce(op, dims_of(term, dim))
    return term.to(call.dtype)


for _op, _logical in (("amax", "any"), ("amin", "all")):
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


@rule("std_mean.correction", takes=Takes.FLOATS)
def std_mean(call: Call, *args: Any, **kwargs: Any) -> tuple[Term, Term]:
    mean, variance, scale = _spread(call, *args, **kwargs)
    return variance.apply("sqrt") / scale, mean


@rule("std.correction", takes=Takes.FLOATS)
def std(call: Call, *args: Any, **kwargs: Any) -> Term:
    return std_mean(call, *args, **kwargs)[0]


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
    if known(ord) == 0:
        return call.rounded(x).apply("ne", 0).to(term.dtype).reduce("sum", dims)
    if ord == 1 or all(term.shape[dim] == 1 for dim in dims):
        return term.apply("abs").reduce("sum", dims)
    if ord == 2:
        return (term * term).reduce("sum", dims).apply("sqrt")
    if math.isinf(ord):
        return term.apply("abs").reduce("amax" if ord > 0 else "amin", dims)
    return term.apply("abs").apply("pow", ord).reduce("sum", dims).apply("pow", 1 / ord)


@rule("norm.Scalar", "norm.ScalarOpt_dim", takes=Takes.FLOATS)
def norm(call: Call, x: Node, p: Any = 2, dim: Any = None, keepdim: bool = False) -> Term:
    """The older op, which ``pairwise_distance`` still calls."""
    return vector_norm(call, x, 2 if p is None else p, dim)


def _check_softmax_dtypes(call: Call, result: DType, operand: DType, widens: bool) -> None:
    if widens and not (
        call.target.eager.widens_softmax and (operand, result) == (FLOAT16, FLOAT32)
    ):
        raise RefusedError(f"a softmax from {operand} to {result}")


def _parts_of(call: Call, x: Node, dim: int) -> tuple[Term, Term, Term]:
    """As ``_softmax_parts``, in one pass over a long row."""
    term = call.get(x)
    pieces = in_pieces(call, x, term, dims_of(term, dim))
    if pieces is None:
        return _softmax_parts(term, dim)
    peaks = pieces.term.reduce("amax", pieces.inner)
    # A piece that is all minus infinity must add nothing, and not NaN.
    floors = peaks.apply("maximum", torch.finfo(torch_dtype(term.dtype)).min)
    totals = (pieces.term - floors).apply("exp").reduce("sum", pieces.inner)
    peak = peaks.reduce("amax", pieces.outer)
    total = (totals * (floors - peak).apply("exp")).reduce("sum", pieces.outer)
    peak, total = (each.reshape((*term.shape[:-1], 1)) for each in (peak, total))
    return peak, term - peak, total


def _softmax_parts(term: Term, dim: int) -> tuple[Term, Term, Term]:
    """The peak, each value less the peak, and the sum of their exponentials."""
    dims = dims_of(term, dim)
    peak = term.reduce("amax", dims)
    return peak, term - peak, (term - peak).apply("exp").reduce("sum", dims)


@rule("prims.prepare_softmax_online.default")
def prepare_softmax(call: Call, x: Node, dim: int) -> tuple[Term, Term]:
    peak, _, total = _parts_of(call, x, dim)
    return peak, total


@rule("_softmax.default", takes=Takes.FLOATS)
def softmax(call: Call, x: Node, dim: int, half_to_float: bool) -> Term:
    _check_softmax_dtypes(call, call.dtype, call.dtype_of(x), half_to_float)
    _, shifted, total = _parts_of(call, x, dim)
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
    _, shifted, total = _parts_of(call, x, dim)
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
    dims = dims_of(y, dim)
    total = call.builder.known_sums.get((dy.position, *dims)) or dy.reduce("sum", dims)
    return dy - y.apply("exp") * total
