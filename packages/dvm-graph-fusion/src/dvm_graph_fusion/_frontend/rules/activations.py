"""Activation functions, and their backwards.

Given NaN, the vector and scalar loops of some of eager's CPU backwards disagree. These rules follow
the scalar loops, as CUDA does.
"""

import math
from typing import Any

from torch.fx import Node

from ..._ir.builder import Term
from ..._ir.dtypes import FLOAT32
from ..._ir.errors import DeclinedError
from ..call import Call
from . import probes
from .operands import RefusedError, Takes, check_fits, known
from .pointwise import clamp
from .registry import rule


def _times(call: Call, term: Term, *factors: Any) -> Term:
    for factor in factors:
        if isinstance(factor, Node) or factor != 1:
            term = term * call.get(factor)
    return term


@rule("hardtanh.default", takes=Takes.FLOATS)
def hardtanh(call: Call, x: Node, min_val: Any = -1, max_val: Any = 1) -> Term:
    return clamp(call, x, min_val, max_val)


@rule("relu.default", takes=Takes.NUMBERS)
def relu(call: Call, x: Node) -> Term:
    return clamp(call, x, 0)


@rule("leaky_relu.default", takes=Takes.FLOATS)
def leaky_relu(call: Call, x: Node, negative_slope: Any = 0.01) -> Term:
    return leaky_relu_backward(call, x, x, negative_slope, False)


@rule("leaky_relu_backward.default", takes=Takes.ONE_FLOAT)
def leaky_relu_backward(call: Call, grad: Node, x: Node, slope: Any, is_result: bool) -> Term:
    if is_result and (isinstance(slope, Node) or slope < 0):
        raise RefusedError("a slope that can be negative")
    term = call.get(grad)
    return call.get(x).apply("gt", 0).apply("where", term, term * call.get(slope))


@rule("hardtanh_backward.default", takes=Takes.ONE_FLOAT)
def hardtanh_backward(call: Call, grad: Node, x: Node, min_val: Any, max_val: Any) -> Term:
    term = call.rounded(x)
    is_flat = term.apply("le", call.get(min_val)).apply("or", term.apply("ge", call.get(max_val)))
    return is_flat.apply("where", 0, call.get(grad))


@rule("_prelu_kernel.default", takes=Takes.ONE_FLOAT)
def prelu(call: Call, x: Node, weight: Node) -> Term:
    term = call.get(x)
    return term.apply("gt", 0).apply("where", term, term * call.get(weight))


@rule("_prelu_kernel_backward.default", takes=Takes.ONE_FLOAT)
def prelu_backward(call: Call, grad: Node, x: Node, weight: Node) -> tuple[Term, Term]:
    """Autograd sums the second result to the weight's shape."""
    dy, term = call.get(grad), call.rounded(x)
    passes = term.apply("gt", 0)
    return passes.apply("where", dy, dy * call.get(weight)), passes.apply("where", 0, dy * term)


def mean_slope(
    lower: Any = 1 / 8, upper: Any = 1 / 3, training: bool = False, generator: Any = None
) -> float:
    """Outside training, ``rrelu`` is ``leaky_relu`` with this slope."""
    if training:
        raise DeclinedError("a random draw")
    if not -math.inf < known(lower) <= known(upper) < math.inf:
        raise RefusedError("bounds that are out of order")
    return (lower + upper) / 2


@rule("rrelu_with_noise_functional.default", takes=Takes.ONE_FLOAT)
def rrelu(call: Call, x: Node, noise: Node, *args: Any, **kwargs: Any) -> tuple[Term, Term]:
    if call.get(x).shape != call.builder.shape(call.builder.describe(noise).shape):
        raise RefusedError("noise of another shape")
    return leaky_relu(call, x, mean_slope(*args, **kwargs)), call.get(noise)


@rule("rrelu_with_noise_backward.default", takes=Takes.ONE_FLOAT)
def rrelu_backward(
    call: Call,
    grad: Node,
    x: Node,
    noise: Node,
    lower: Any,
    upper: Any,
    training: bool,
    is_result: bool,
) -> Term:
    if training:
        return call.get(grad) * call.get(noise)
    return leaky_relu_backward(call, grad, x, mean_slope(lower, upper, training), is_result)


def _threshold(call: Call, bound: Any) -> Term:
    return call.get(bound, exact=call.target.eager.rounds_thresholds)


@rule("threshold.default", takes=Takes.FLOATS)
def threshold(call: Call, x: Node, threshold: Any, value: Any) -> Term:
    term = call.rounded(x)
    return term.apply("le", _threshold(call, threshold)).apply("where", call.rounded(value), term)


@rule("threshold_backward.default", takes=Takes.ONE_FLOAT)
def threshold_backward(call: Call, grad: Node, x: Node, threshold: Any) -> Term:
    is_cut = call.rounded(x).apply("le", _threshold(call, threshold))
    return is_cut.apply("where", 0, call.get(grad))


@rule("hardshrink.default", takes=Takes.FLOATS)
def hardshrink(call: Call, x: Node, lambd: Any = 0.5) -> Term:
    return shrink_backward(call, x, x, lambd)


@rule("softshrink.default", takes=Takes.FLOATS)
def softshrink(call: Call, x: Node, lambd: Any = 0.5) -> Term:
    if not 0 <= known(lambd) < math.inf:
        raise RefusedError("a bound that is negative or not finite")
    term, bound = call.get(x), _threshold(call, lambd)
    if call.target.eager.is_probed and probes.softshrink_rounds_its_bound():
        bound = call.rounded(lambd)
    return term - term.apply("maximum", bound.apply("neg")).apply("minimum", bound)


@rule("hardshrink_backward.default", "softshrink_backward.default", takes=Takes.ONE_FLOAT)
def shrink_backward(call: Call, grad: Node, x: Node, lambd: Any) -> Term:
    is_cut = call.rounded(x).apply("abs").apply("le", call.rounded(lambd))
    return is_cut.apply("where", 0, call.get(grad))


def _ramp(x: Term) -> Term:
    """It rises from 0 at -3 to 6 at 3."""
    return (x + 3).apply("maximum", 0).apply("minimum", 6)


def _sixth(call: Call) -> Term:
    """Eager's constant is a float32, even for float64 values."""
    return call.builder.constant(1 / 6, FLOAT32).to(call.dtype.computed_in)


def _over_six(call: Call, term: Term) -> Term:
    return term * _sixth(call) if call.target.eager.multiplies_by_a_sixth else term / 6


@rule("hardsigmoid.default", takes=Takes.FLOATS)
def hardsigmoid(call: Call, x: Node) -> Term:
    return _over_six(call, _ramp(call.get(x)))


@rule("hardsigmoid_backward.default", takes=Takes.ONE_FLOAT)
def hardsigmoid_backward(call: Call, grad: Node, x: Node) -> Term:
    is_rising = call.rounded(x).apply("abs").apply("lt", 3)
    return is_rising.apply("where", call.get(grad) * _sixth(call), 0)


@rule("hardswish.default", takes=Takes.FLOATS)
def hardswish(call: Call, x: Node) -> Term:
    return _over_six(call, call.get(x) * _ramp(call.get(x)))


@rule("hardswish_backward.default", takes=Takes.ONE_FLOAT)
def hardswish_backward(call: Call, grad: Node, x: Node) -> Term:
    dy, term = call.get(grad), call.rounded(x)
    rising = term.apply("lt", 3).apply("where", dy * (term / 3 + 0.5), dy)
    return term.apply("le", -3).apply("where", 0, rising)


@rule("elu.default", takes=Takes.FLOATS)
def elu(call: Call, x: Node, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Term:
    term = call.get(x)
    below = _times(call, _times(call, term, input_scale).apply("expm1"), alpha, scale)
    return term.apply("gt", 0).apply("where", _times(call, term, scale), below)


@rule("celu.default", takes=Takes.FLOATS)
def celu(call: Call, x: Node, alpha: Any = 1.0) -> Term:
    if known(alpha) == 0:
        raise RefusedError("an alpha of zero")
    check_fits(1 / alpha, call.dtype)
    return elu(call, x, alpha, 1, 1 / alpha)


@rule("elu_backward.default", takes=Takes.ONE_FLOAT)
def elu_backward(
    call: Call, grad: Node, alpha: Any, scale: Any, input_scale: Any, is_result: bool, x: Node
) -> Term:
    if is_result and known(alpha) < 0:
        raise RefusedError("a negative alpha")
    dy, term = call.get(grad), call.rounded(x)
    if is_result:
        below = _times(call, dy, input_scale) * (term + call.get(alpha) * call.get(scale))
    else:
        growth = _times(call, term, input_scale).apply("exp")
        below = _times(call, dy, input_scale, alpha, scale) * growth
    return term.apply("le", 0).apply("where", below, _times(call, dy, scale))


def _softplus(x: Term) -> Term:
    return x.apply("exp").apply("log1p")


@rule("softplus.default", takes=Takes.FLOATS)
def softplus(call: Call, x: Node, beta: Any = 1, threshold: Any = 20) -> Term:
    term = call.rounded(x)
    scaled = _times(call, term, beta)
    curve = _softplus(scaled) if scaled is term else _softplus(scaled) / call.get(beta)
    return scaled.apply("gt", call.get(threshold)).apply("where", term, curve)


@rule("softplus_backward.default", takes=Takes.ONE_FLOAT)
def softplus_backward(call: Call, grad: Node, x: Node, beta: Any, threshold: Any) -> Term:
    dy, scaled = call.get(grad), _times(call, call.rounded(x), beta)
    growth = scaled.apply("exp")
    return scaled.apply("gt", call.get(threshold)).apply("where", dy, dy * growth / (growth + 1))


@rule("mish.default", takes=Takes.FLOATS)
def mish(call: Call, x: Node) -> Term:
    return call.get(x) * _softplus(call.get(x)).apply("tanh")


@rule("mish_backward.default", takes=Takes.ONE_FLOAT)
def mish_backward(call: Call, grad: Node, x: Node) -> Term:
    term = call.get(x)
    gate = _softplus(term).apply("tanh")
    return call.get(grad) * (gate + term * term.apply("sigmoid") * (1 - gate * gate))


def _decay(x: Term) -> Term:
    return x.apply("abs").apply("neg").apply("exp")


def log_sigmoid(x: Term) -> Term:
    return x.apply("minimum", 0) - _decay(x).apply("log1p")


@rule("log_sigmoid_forward.default", takes=Takes.FLOATS)
def log_sigmoid_forward(call: Call, x: Node) -> tuple[Term, Term]:
    return log_sigmoid(call.get(x)), _decay(call.get(x))


@rule("log_sigmoid_backward.default", takes=Takes.ONE_FLOAT)
def log_sigmoid_backward(call: Call, grad: Node, x: Node, buffer: Node) -> Term:
    term = call.get(x)
    decay = call.get(buffer) if call.target.eager.buffers_log_sigmoid else _decay(term)
    tail = decay / (decay + 1)
    return term.apply("lt", 0).apply("where", 1 - tail, tail) * call.get(grad)


def _halves(term: Term, dim: int, length: Any) -> tuple[Term, Term]:
    if not term.shape or length + length != term.shape[dim]:
        raise RefusedError("a size that may be odd")
    dim %= len(term.shape)
    return term.narrow(dim, 0, length), term.narrow(dim, length, length)


@rule("glu.default", takes=Takes.FLOATS)
def glu(call: Call, x: Node, dim: int = -1) -> Term:
    values, gates = _halves(call.get(x), dim, call.shape[dim])
    return values * gates.apply("sigmoid")


@rule("glu_backward.default", takes=Takes.ONE_FLOAT)
def glu_backward(call: Call, grad: Node, x: Node, dim: int) -> Term:
    dy = call.get(grad)
    values, gates = _halves(call.get(x), dim, dy.shape[dim])
    if dy.shape != values.shape:
        raise RefusedError("a gradient of another shape")
    share = gates.apply("sigmoid")
    parts = share * dy, (1 - share) * share * values * dy
    return call.builder.cat(parts, dim % len(dy.shape))


@rule("gelu.default", takes=Takes.FLOATS)
def gelu(call: Call, x: Node, approximate: str = "none") -> Term:
    return call.get(x).apply("gelu_tanh" if approximate == "tanh" else "gelu")


@rule("gelu_backward.default", takes=Takes.ONE_FLOAT)
def gelu_backward(call: Call, grad: Node, x: Node, approximate: str = "none") -> Term:
    if call.get(grad).shape != call.get(x).shape:
        raise RefusedError("a gradient of another shape")
    slope = "gelu_tanh_slope" if approximate == "tanh" else "gelu_slope"
    return call.get(x).apply(slope) * call.get(grad)


@rule("silu_backward.default", takes=Takes.ONE_FLOAT)
def silu_backward(call: Call, grad: Node, x: Node) -> Term:
    return call.get(x).apply("silu_slope") * call.get(grad)


@rule("sigmoid_backward.default", takes=Takes.ONE_FLOAT)
def sigmoid_backward(call: Call, grad: Node, output: Node) -> Term:
    return (1 - call.get(output)) * call.get(grad) * call.get(output)


@rule("tanh_backward.default", takes=Takes.ONE_FLOAT)
def tanh_backward(call: Call, grad: Node, output: Node) -> Term:
    return (1 - call.get(output) * call.get(output)) * call.get(grad)
