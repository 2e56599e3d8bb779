"""Losses that have kernels of their own, and their backwards. The rest arrive as plain ops."""

import math
from typing import Any

from torch.fx import Node

from ..._ir.builder import Term
from ..._ir.dtypes import FLOAT32, INT64
from ..._ir.errors import DeclinedError
from ..._ir.sizes import Shape, broadcast_shape, product, replaced
from ..call import Call
from .activations import log_sigmoid
from .one_hot import checked, one_hot
from .operands import RefusedError, Takes, known
from .registry import rule

_NONE, _MEAN, _SUM = range(3)
# The bounds that keep eager's binary cross entropy, and its gradient, finite.
_LEAST_LOG, _LEAST_VARIANCE = -100, 1e-12


def _all_dims(term: Term) -> range:
    return range(len(term.shape))


def _check_reduction(reduction: int) -> None:
    if reduction not in (_NONE, _MEAN, _SUM):
        raise RefusedError("an unknown reduction")


def _reduced(losses: Term, reduction: int) -> Term:
    _check_reduction(reduction)
    if reduction == _NONE:
        return losses
    dims = _all_dims(losses)
    return losses.mean(dims) if reduction == _MEAN else losses.reduce("sum", dims)


def _within(term: Term, shape: Shape) -> Term:
    if broadcast_shape([term.shape, shape]) != shape:
        raise RefusedError("an operand that is larger than the input")
    return term


def _pair(call: Call, x: Node, target: Node, exact: bool = False) -> tuple[Term, Term]:
    """``torch.nn.functional`` has given both the same shape."""
    first, second = call.get(x, exact=exact), call.get(target, exact=exact)
    if first.shape != second.shape:
        raise RefusedError("a target of another shape")
    return first, second


def _error(call: Call, x: Node, target: Node) -> Term:
    first, second = _pair(call, x, target)
    return first - second


def _weighted(call: Call, term: Term, weight: Node | None) -> Term:
    return term if weight is None else term * _within(call.get(weight), term.shape)


def _gradient(call: Call, slope: Term, grad: Node, reduction: int) -> Term:
    _check_reduction(reduction)
    dy = _within(call.get(grad), slope.shape)
    return slope * (dy / slope.count(_all_dims(slope)) if reduction == _MEAN else dy)


@rule("mse_loss.default", takes=Takes.ONE_FLOAT)
def mse_loss(call: Call, x: Node, target: Node, reduction: int = _MEAN) -> Term:
    error = _error(call, x, target)
    return _reduced(error * error, reduction)


@rule("mse_loss_backward.default", takes=Takes.ONE_FLOAT)
def mse_loss_backward(call: Call, grad: Node, x: Node, target: Node, reduction: int) -> Term:
    return _gradient(call, _error(call, x, target) * 2, grad, reduction)


def _knee(call: Call, width: Any) -> Term:
    """The error at which a parabola gives way to a line."""
    if not 0 < known(width) < math.inf:
        raise RefusedError("a beta or delta that is not positive")
    return call.get(width)


def _clipped(error: Term, knee: Term) -> Term:
    return error.apply("maximum", knee * -1).apply("minimum", knee)


@rule("smooth_l1_loss.default", takes=Takes.ONE_FLOAT)
def smooth_l1_loss(
    call: Call, x: Node, target: Node, reduction: int = _MEAN, beta: Any = 1.0
) -> Term:
    size, knee = _error(call, x, target).apply("abs"), _knee(call, beta)
    losses = size.apply("lt", knee).apply("where", size * 0.5 * size / knee, size - knee * 0.5)
    return _reduced(losses, reduction)


@rule("smooth_l1_loss_backward.default", takes=Takes.ONE_FLOAT)
def smooth_l1_loss_backward(
    call: Call, grad: Node, x: Node, target: Node, reduction: int, beta: Any
) -> Term:
    knee = _knee(call, beta)
    return _gradient(call, _clipped(_error(call, x, target), knee) / knee, grad, reduction)


@rule("huber_loss.default", takes=Takes.ONE_FLOAT)
def huber_loss(call: Call, x: Node, target: Node, reduction: int = _MEAN, delta: Any = 1.0) -> Term:
    size, knee = _error(call, x, target).apply("abs"), _knee(call, delta)
    losses = size.apply("lt", knee).apply("where", size * 0.5 * size, (size - knee * 0.5) * knee)
    return _reduced(losses, reduction)


@rule("huber_loss_backward.default", takes=Takes.ONE_FLOAT)
def huber_loss_backward(
    call: Call, grad: Node, x: Node, target: Node, reduction: int, delta: Any
) -> Term:
    return _gradient(call, _clipped(_error(call, x, target), _knee(call, delta)), grad, reduction)


@rule("soft_margin_loss.default", takes=Takes.ONE_FLOAT)
def soft_margin_loss(call: Call, x: Node, target: Node, reduction: int = _MEAN) -> Term:
    scores, signs = _pair(call, x, target)
    return _reduced((scores * signs).apply("neg").apply("exp").apply("log1p"), reduction)


@rule("soft_margin_loss_backward.default", takes=Takes.ONE_FLOAT)
def soft_margin_loss_backward(
    call: Call, grad: Node, x: Node, target: Node, reduction: int
) -> Term:
    scores, signs = _pair(call, x, target)
    odds = (scores * signs).apply("neg").apply("exp")
    return _gradient(call, (signs * odds / (odds + 1)).apply("neg"), grad, reduction)


def _is_probability(term: Term) -> Term:
    return term.apply("ge", 0).apply("and", term.apply("le", 1))


@rule("binary_cross_entropy.default", takes=Takes.ONE_FLOAT)
def binary_cross_entropy(
    call: Call, x: Node, target: Node, weight: Any = None, reduction: int = _MEAN
) -> Term:
    chances, truths = _pair(call, x, target, exact=True)
    # A value outside [0, 1] gives an index that is out of range, so the kernel raises, as eager's.
    is_invalid = _is_probability(chances).apply("and", _is_probability(truths)).apply("not")
    zero = checked(is_invalid.to(INT64), 1).to(chances.dtype)
    log_yes = chances.apply("log").apply("maximum", _LEAST_LOG)
    log_no = chances.apply("neg").apply("log1p").apply("maximum", _LEAST_LOG)
    losses = (truths - 1) * log_no - truths * log_yes - zero
    return _reduced(_weighted(call, losses, weight), reduction)


@rule("binary_cross_entropy_backward.default", takes=Takes.ONE_FLOAT)
def binary_cross_entropy_backward(
    call: Call, grad: Node, x: Node, target: Node, weight: Any = None, reduction: int = _MEAN
) -> Term:
    if call.get(grad).shape not in ((), call.shape):  # Eager squeezes before it broadcasts.
        raise RefusedError("a gradient of another shape")
    chances, truths = _pair(call, x, target, exact=True)
    least = call.builder.constant(_LEAST_VARIANCE, FLOAT32).to(call.dtype).to(chances.dtype)
    slope = (chances - truths) / ((1 - chances) * chances).apply("maximum", least)
    return _gradient(call, _weighted(call, slope, weight), grad, reduction)


@rule("binary_cross_entropy_with_logits.default", takes=Takes.ONE_FLOAT)
def binary_cross_entropy_with_logits(
    call: Call,
    x: Node,
    target: Node,
    weight: Any = None,
    pos_weight: Any = None,
    reduction: int = _MEAN,
) -> Term:
    logits, truths = _pair(call, x, target)
    log_yes = log_sigmoid(logits)
    if pos_weight is not None:
        log_yes = log_yes * ((_within(call.get(pos_weight), logits.shape) - 1) * truths + 1)
    return _reduced(_weighted(call, (1 - truths) * logits - log_yes, weight), reduction)


class _Labels:
    """A class for each row of scores. Its terms have the scores' rank."""

    def __init__(self, call: Call, x: Node, target: Node, weight: Any, ignored: Any) -> None:
        if call.dtype_of(target) is not INT64:
            raise DeclinedError("targets that are not int64")
        self.scores_shape = shape = call.builder.shape(call.builder.describe(x).check().shape)
        self.dim = dim = 0 if len(shape) == 1 else 1
        labels = call.get(target, INT64)
        if labels.shape != shape[:dim] + shape[dim + 1 :]:
            raise RefusedError("a target of another shape")
        labels = labels.reshape(replaced(shape, dim, 1))
        self.counts = labels.apply("ne", call.get(ignored, INT64))
        self.places = self.counts.apply("where", labels, 0)
        self.class_weights = None
        if weight is not None:
            if call.get(weight).shape != (shape[dim],):
                raise RefusedError("weights that are not one for each class")
            self.class_weights = call.get(weight).reshape(
                replaced((1,) * len(shape), dim, shape[dim])
            )

    def pick(self, term: Term) -> Term:
        return term.expand(self.scores_shape).gather(self.dim, self.places)


@rule("nll_loss_forward.default", "nll_loss2d_forward.default", takes=Takes.ONE_FLOAT)
def nll_loss(
    call: Call, x: Node, target: Node, weight: Any, reduction: int, ignore_index: Any
) -> tuple[Term, Term]:
    _check_reduction(reduction)
    labels = _Labels(call, x, target, weight, ignore_index)
    losses = labels.pick(call.get(x)).apply("neg")
    weights = labels.counts.to(losses.dtype)
    if labels.class_weights is not None:
        if reduction == _MEAN and not labels.dim:
            raise DeclinedError("a weighted mean of one loss, for which eager's kernels differ")
        weights = labels.counts.apply("where", labels.pick(labels.class_weights), 0)
        losses = losses * weights
    losses = labels.counts.apply("where", losses, 0)
    if reduction == _NONE and labels.dim:
        return losses, call.get(0)
    total, total_weight = (term.reduce("sum", _all_dims(term)) for term in (losses, weights))
    return total / total_weight if reduction == _MEAN else total, total_weight


@rule("nll_loss_backward.default", "nll_loss2d_backward.default", takes=Takes.ONE_FLOAT)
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
    _check_reduction(reduction)
    labels = _Labels(call, x, target, weight, ignore_index)
    dy, shape = call.get(grad), labels.scores_shape
    if reduction == _NONE:
        dy = dy.reshape(labels.places.shape)
    elif product(dy.shape) != 1:
        raise RefusedError("a gradient of another shape")
    elif reduction == _MEAN:
        dy = dy / call.get(total_weight)
    slope = dy.apply("neg")
    if labels.class_weights is not None:
        slope = slope * labels.class_weights
    places = labels.counts.apply("where", checked(labels.places, shape[labels.dim]), -1)
    gradient = one_hot(places, labels.dim, shape).apply("where", slope, 0)
    if labels.class_weights is None:
        row_sums = places.apply("ge", 0).apply("where", slope + 0, 0)
        call.builder.known_sums[gradient.position, labels.dim] = row_sums
    return gradient
