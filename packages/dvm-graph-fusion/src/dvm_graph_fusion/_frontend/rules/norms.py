"""Layer, RMS, batch and group normalisation. They are expanded here, since tracing that is slow."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from ..._ir.builder import Term
from ..._ir.errors import DeclinedError
from ..._ir.reference import torch_dtype
from ..._ir.sizes import Shape, exact_quotient
from ..call import Call
from .long_rows import in_pieces
from .moments import moments, moments_of_pieces, plain_moments, sums_exactly
from .operands import RefusedError, Takes
from .registry import rule

Results = tuple[Term | None, ...]


def _last_dims(term: Term, count: int) -> tuple[list[int], list[int]]:
    """The dims before the last ``count``, and those."""
    dims = list(range(len(term.shape)))
    return dims[: len(dims) - count], dims[len(dims) - count :]


def _affine(term: Term, weight: Term | None, bias: Term | None = None) -> Term:
    term = term if weight is None else term * weight
    return term if bias is None else term + bias


def _moments(call: Call, x: Node, term: Term, dims: Sequence[int]) -> tuple[Term, Term, Term]:
    pieces = in_pieces(call, x, term, dims)
    if pieces is None:
        return moments(term, dims)
    shape = tuple(1 if dim in dims else size for dim, size in enumerate(term.shape))
    mean, variance = moments_of_pieces(pieces, shape)
    return mean, variance, term - mean


def _standardise(measured: tuple[Term, Term, Term], eps: Term) -> tuple[Term, Term, Term]:
    """The result, the mean, and the reciprocal of the standard deviation."""
    mean, variance, centred = measured
    scale = (variance + eps).apply("rsqrt")
    return centred * scale, mean, scale


@rule("native_layer_norm.default", takes=Takes.NORM)
def layer_norm(call: Call, x: Node, shape: Any, weight: Any, bias: Any, eps: Any) -> Results:
    term, dtype = call.get(x), call.dtype_of(x)
    dims = _last_dims(term, len(shape))[1]
    if sums_exactly(term, dims, dtype):
        measured = plain_moments(call.rounded(x), dims, dtype)
    else:
        measured = _moments(call, x, term, dims)
    normal, mean, scale = _standardise(measured, call.get(eps))
    return _affine(normal, call.optional(weight), call.optional(bias)), mean, scale


@rule("native_layer_norm_backward.default", takes=Takes.NORM)
def layer_norm_backward(
    call: Call, grad: Node, x: Node, shape: Any, mean: Node, rstd: Node, weight: Any, *unused: Any
) -> Results:
    dy, scale = call.get(grad), call.get(rstd)
    outer, inner = _last_dims(dy, len(shape))
    normal = (call.get(x) - call.get(mean)) * scale
    scaled = _affine(dy, call.optional(weight))
    dx = (scaled - scaled.mean(inner) - normal * (scaled * normal).mean(inner)) * scale
    return dx, (dy * normal).reduce("sum", outer), dy.reduce("sum", outer)


@rule("_fused_rms_norm.default", takes=Takes.ONE_FLOAT)
def rms_norm(call: Call, x: Node, shape: Any, weight: Any, eps: Any) -> Results:
    term = call.get(x)
    eps = torch.finfo(torch_dtype(term.dtype)).eps if eps is None else eps
    scale = ((term * term).mean(_last_dims(term, len(shape))[1]) + call.get(eps)).apply("rsqrt")
    return _affine(term * scale, call.optional(weight)), scale


@rule("_fused_rms_norm_backward.default", takes=Takes.ONE_FLOAT)
def rms_norm_backward(
    call: Call, grad: Node, x: Node, shape: Any, rstd: Node, weight: Any, output_mask: Any
) -> Results:
    dy, scale = call.get(grad), call.get(rstd)
    outer, inner = _last_dims(dy, len(shape))
    normal, scaled = call.get(x) * scale, _affine(dy, call.optional(weight))
    dx = (scaled - normal * (scaled * normal).mean(inner)) * scale
    return dx, (dy * normal).reduce("sum", outer)


class _Channels:
    """Operands that have one value for each channel, which is dim 1."""

    def __init__(self, call: Call, x: Node) -> None:
        self.call, self.node, self.x = call, x, call.get(x)
        self.others = [dim for dim in range(len(self.x.shape)) if dim != 1]
        self.shape: Shape = (self.x.shape[1], *[1] * (len(self.others) - 1))

    def get(self, node: Node) -> Term:
        return self.call.get(node, self.x.dtype).reshape(self.shape)

    def optional(self, node: Node | None) -> Term | None:
        return None if node is None else self.get(node)

    def grouped_shape(self, groups: int) -> Shape:
        """The channels' dim becomes two: the group, and the place in it."""
        batch, count, *rest = self.x.shape
        per_group = exact_quotient(count, self.call.builder.size(groups))
        if per_group is None:
            raise DeclinedError("a dynamic number of channels")
        return (batch, self.call.builder.size(groups), per_group, *rest)


@rule("_native_batch_norm_legit_no_training.default", takes=Takes.BATCH_NORM)
def batch_norm_inference(
    call: Call, x: Node, weight: Any, bias: Any, mean: Node, var: Node, momentum: Any, eps: Any
) -> Results:
    channels = _Channels(call, x)
    scale = (channels.get(var) + call.get(eps)).apply("rsqrt")
    result = (channels.x - channels.get(mean)) * _affine(scale, channels.optional(weight))
    return _affine(result, None, channels.optional(bias)), channels.get(mean), scale


def _over_batch(channels: _Channels, weight: Any, bias: Any, eps: Any) -> tuple[Term, ...]:
    """The result, the mean, the reciprocal of the standard deviation, and the variance."""
    # The result has a pass of its own, which is shortest if it starts from the values.
    mean, variance, _ = _moments(channels.call, channels.node, channels.x, channels.others)
    scale = (variance + channels.call.get(eps)).apply("rsqrt")
    normal = (channels.x - mean) * scale
    return (
        _affine(normal, channels.optional(weight), channels.optional(bias)),
        mean,
        scale,
        variance,
    )


@rule("_native_batch_norm_legit.no_stats", takes=Takes.BATCH_NORM)
def batch_norm_without_statistics(
    call: Call, x: Node, weight: Any, bias: Any, training: bool, momentum: Any, eps: Any
) -> Results:
    if not training:
        raise RefusedError("no statistics outside training")
    return _over_batch(_Channels(call, x), weight, bias, eps)[:3]


@rule("_native_batch_norm_legit_functional.default", takes=Takes.BATCH_NORM)
def batch_norm_training(
    call: Call,
    x: Node,
    weight: Any,
    bias: Any,
    running_mean: Node,
    running_var: Node,
    training: bool,
    momentum: Any,
    eps: Any,
) -> Results:
    if not training:
        raise DeclinedError("the functional form outside training")
    channels, share = _Channels(call, x), call.get(momentum)
    result, mean, scale, variance = _over_batch(channels, weight, bias, eps)
    count = channels.x.count(channels.others)
    running = [
        channels.get(old) * (1 - share) + new * share
        for old, new in ((running_mean, mean), (running_var, variance * (count / (count - 1))))
    ]
    return result, mean, scale, *running


@rule("native_batch_norm_backward.default", takes=Takes.BATCH_NORM)
def batch_norm_backward(
    call: Call,
    grad: Node,
    x: Node,
    weight: Any,
    running_mean: Any,
    running_var: Any,
    saved_mean: Any,
    saved_scale: Any,
    training: bool,
    eps: Any,
    output_mask: Any,
) -> Results:
    channels, dy = _Channels(call, x), call.get(grad)
    if training:
        mean, scale = channels.get(saved_mean), channels.get(saved_scale)
    else:
        mean = channels.get(running_mean)
        scale = (channels.get(running_var) + call.get(eps)).apply("rsqrt")
    normal, count = (channels.x - mean) * scale, dy.count(channels.others)
    d_weight, d_bias = (term.reduce("sum", channels.others) for term in (dy * normal, dy))
    dx = dy - d_bias / count - normal * (d_weight / count) if training else dy
    return dx * _affine(scale, channels.optional(weight)), d_weight, d_bias


@rule("native_group_norm.default", takes=Takes.NORM)
def group_norm(
    call: Call, x: Node, weight: Any, bias: Any, n: Any, c: Any, hw: Any, groups: int, eps: Any
) -> Results:
    channels = _Channels(call, x)
    grouped = channels.x.reshape(channels.grouped_shape(groups))
    measured = _moments(call, x, grouped, range(2, len(grouped.shape)))
    normal, mean, scale = _standardise(measured, call.get(eps))
    normal = normal.reshape(channels.x.shape)
    return _affine(normal, channels.optional(weight), channels.optional(bias)), mean, scale


@rule("native_group_norm_backward.default", takes=Takes.NORM)
def group_norm_backward(
    call: Call,
    grad: Node,
    x: Node,
    mean: Node,
    rstd: Node,
    weight: Any,
    n: Any,
    c: Any,
    hw: Any,
    groups: int,
    output_mask: Any,
) -> Results:
    channels = _Channels(call, x)
    shape = channels.grouped_shape(groups)
    pixels = range(3, len(shape))
    per_group, per_channel = (*shape[:2], 1), (1, *shape[1:3])

    def spread(node: Node, sizes: Shape) -> Term:
        return call.get(node, channels.x.dtype).reshape((*sizes, *[1] * len(pixels)))

    dy, scale = call.get(grad).reshape(shape), spread(rstd, per_group)
    normal = (channels.x.reshape(shape) - spread(mean, per_group)) * scale
    gain = None if weight is None else spread(weight, per_channel)
    # All three results follow from these sums over each channel of each image.
    total, moment = (term.reduce("sum", pixels) for term in (dy, dy * normal))
    count = dy.count([2, *pixels])
    offset, tilt = (_affine(term, gain).reduce("sum", [2]) / count for term in (total, moment))
    dx = (_affine(dy, gain) - offset - normal * tilt) * scale
    return dx, moment.reduce("sum", [0]), total.reduce("sum", [0])
