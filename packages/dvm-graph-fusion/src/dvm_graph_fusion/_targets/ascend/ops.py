"""The ops of a program that Ascend runs: in which dtypes, and with which builder method."""

import math
from collections.abc import Callable
from typing import NamedTuple

from ..._ir.builder import Term
from ..._ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT32, INT64, DType
from ..._ir.ops import CANCELLED, LARGEST_SCALE, UNIT_SCALES

DTYPES = (FLOAT32, FLOAT16, BFLOAT16, INT32, INT64, BOOL)

# A program never computes in 16 bits, so float32 stands for all three float dtypes.
_FLOAT = (FLOAT32,)
_NUMERIC = (FLOAT32, INT32, INT64)
_BOOL = (BOOL,)


class Native(NamedTuple):
    method: str
    dtypes: tuple[DType, ...] = _FLOAT


class Composed(NamedTuple):
    expand: Callable[..., Term]
    dtypes: tuple[DType, ...] = _FLOAT


NATIVE = {
    "add": Native("add", _NUMERIC),
    "sub": Native("sub", _NUMERIC),
    "mul": Native("mul", (FLOAT32, INT32)),
    "eq": Native("equal", _NUMERIC),
    "ne": Native("not_equal", _NUMERIC),
    "lt": Native("less", _NUMERIC),
    "le": Native("less_equal", _NUMERIC),
    "gt": Native("greater", _NUMERIC),
    "ge": Native("greater_equal", _NUMERIC),
    "where": Native("select", _NUMERIC),
    "and": Native("logical_and", _BOOL),
    "or": Native("logical_or", _BOOL),
    "not": Native("logical_not", _BOOL),
    "amax": Native("max"),
    "amin": Native("min"),
    **{op: Native(op) for op in ("div", "pow", "maximum", "minimum", "sum")},
    **{op: Native(op) for op in ("sqrt", "abs", "log", "exp", "reciprocal")},
    **{op: Native(op) for op in ("floor", "ceil", "trunc", "round")},
}

_GELU_SCALE, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


def _sigmoid(x: Term) -> Term:
    return ((x * -1).apply("exp") + 1).apply("reciprocal")


def _gelu_gate(x: Term) -> Term:
    """``(1 + tanh(u)) / 2`` is ``sigmoid(2 u)``."""
    return _sigmoid((x + x * x * x * _GELU_CUBIC) * _GELU_SCALE)


def _gelu_tanh_slope(x: Term) -> Term:
    gate = _gelu_gate(x)
    return gate + x * gate * (1 - gate) * ((x * x * (3 * _GELU_CUBIC) + 1) * _GELU_SCALE)


def _unit_scale(x: Term) -> Term:
    scale = x.builder.constant(2.0**LARGEST_SCALE, FLOAT32)
    for bound, power in UNIT_SCALES:
        scale = x.apply("abs").apply("gt", 2.0**bound).apply("where", 2.0**power, scale)
    return scale


def _corrected_squares(squares: Term, total: Term, share: Term) -> Term:
    excess = (total * share * total).apply("minimum", 2.0**127)
    return (squares - excess).apply("le", excess * CANCELLED).apply("where", 0, squares - excess)


COMPOSED = {
    "max_abs": Composed(lambda a, b: a.apply("abs").apply("maximum", b.apply("abs"))),
    "unit_scale": Composed(_unit_scale),
    "corrected_mean": Composed(lambda a, b, c: b.apply("ne", b).apply("where", a, a + b * c)),
    "corrected_squares": Composed(_corrected_squares),
    "neg": Composed(lambda x: x * -1),
    "rsqrt": Composed(lambda x: x.apply("sqrt").apply("reciprocal")),
    "sigmoid": Composed(_sigmoid),
    "silu": Composed(lambda x: x * _sigmoid(x)),
    "silu_slope": Composed(lambda x: _sigmoid(x) * (x * (1 - _sigmoid(x)) + 1)),
    "gelu_tanh": Composed(lambda x: x * _gelu_gate(x)),
    "gelu_tanh_slope": Composed(_gelu_tanh_slope),
    "xor": Composed(
        lambda a, b: a.apply("or", b).apply("and", a.apply("and", b).apply("not")), _BOOL
    ),
}
