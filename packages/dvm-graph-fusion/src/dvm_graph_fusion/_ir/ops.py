"""The op table. The lowering rules, the opcodes, both machines and the tests are built from it.

The build hook loads this file without torch.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .dtypes import (
    BOOL,
    DOUBLE,
    DTYPES,
    FLOAT,
    FLOAT32,
    FLOAT64,
    INT,
    INT32,
    INT64,
    DType,
    RegisterType,
)


@dataclass(frozen=True)
class Op:
    """An elementwise op.

    ``floats``, ``ints`` and ``doubles`` are C expressions over ``a``, ``b`` and ``c`` for the
    register types: float32 (which also holds bools, as 0 and 1), int64 and float64. One that gives
    its own type of float must be valid for both a scalar and a SIMD vector. The ``v_`` functions
    are supplied by each machine.
    """

    name: str
    arity: int
    floats: str | None
    ints: str | None = None
    reference: Callable[..., Any] | None = None
    """The meaning, over torch tensors. Ops without one exist only in bytecode."""
    aten: tuple[str, ...] = ()
    """ATen overloads that are exactly this op, after type promotion."""
    result: DType | None = None
    """The result's dtype, where it is not the operands'."""
    commutative: bool = False
    discontinuous: bool = False
    """A rounding error could flip the result, so 16-bit operands are rounded first."""
    costly: bool = False
    rare: bool = False
    """The CUDA interpreter calls a function for each element, which keeps it small."""
    checks_integers: bool = False
    """Some integer operands are an error."""
    direct: bool = False
    """On CUDA it reads a 16-bit or single second operand as it is. Others need float32 planes."""
    fuses: tuple[str, str] | None = None
    """For a compound: it computes ``second(first(a, b), c)``."""
    doubles: str | None = ""
    """By default the same as ``floats``."""
    keeps_nans: bool = False
    """It moves or reads a NaN's bits. On the CPU, any NaN from another op is the standard one."""

    def expression(self, operands: RegisterType) -> str | None:
        doubles = self.floats if self.doubles == "" else self.doubles
        return {FLOAT: self.floats, INT: self.ints, DOUBLE: doubles}[operands]

    def result_type(self, operands: RegisterType) -> RegisterType:
        return operands if self.result is None else self.result.register


def _method(name: str) -> Callable[..., Any]:
    return lambda a, *others: getattr(a, name)(*others)


def _unary(name: str, floats: str, ints: str | None = None, **traits: Any) -> Op:
    return Op(name, 1, floats, ints, _method(name), (f"{name}.default",), **traits)


def _library(name: str, rare: bool = False) -> Op:
    return _unary(name, f"v_{name}(a)", costly=True, rare=rare)


def _rounding(name: str) -> Op:
    return _unary(name, f"v_{name}(a)", "a", discontinuous=True)


def _comparison(name: str, symbol: str) -> Op:
    test = f"a {symbol} b ? 1.0f : 0.0f"
    aten = (f"{name}.Tensor", f"{name}.Scalar")
    traits: dict[str, Any] = {"discontinuous": True, "commutative": name in ("eq", "ne")}
    return Op(name, 2, test, test, _method(name), aten, BOOL, **traits)


def _extremum(name: str, symbol: str, **traits: Any) -> Op:
    floats, ints = f"v_{name}(a, b)", f"a {symbol} b ? a : b"
    traits |= {"commutative": True, "keeps_nans": True}
    return Op(name, 2, floats, ints, _method(name), (f"{name}.default",), **traits)


def _bitwise(name: str, floats: str, symbol: str) -> Op:
    aten = (f"bitwise_{name}.Tensor", f"bitwise_{name}.Scalar")
    reference = _method(f"bitwise_{name}")
    return Op(name, 2, floats, f"a {symbol} b", reference, aten, commutative=True, doubles=None)


def _shift(side: str, ints: str) -> Op:
    name, symbol = f"bitwise_{side}_shift", f"__{side[0]}shift__"
    aten = [f"{name}.{form}" for form in ("Tensor", "Tensor_Scalar", "Scalar_Tensor")]
    aten += [f"{symbol}.Tensor", f"{symbol}.Scalar"]
    return Op(f"{side}_shift", 2, None, ints, _method(name), tuple(aten))


def _division(name: str, reference: Callable[..., Any], *aten: str) -> Op:
    call = f"v_{name}(a, b)"
    traits: dict[str, Any] = dict.fromkeys(
        ("discontinuous", "costly", "rare", "checks_integers"), True
    )
    return Op(name, 2, call, call, reference, aten, **traits)


def _activation(name: str, reference: Callable[..., Any], *aten: str) -> Op:
    return Op(name, 1, f"v_{name}(a)", None, reference, aten, costly=True)


def _normal_cdf(a: Any) -> Any:
    return 0.5 * (1 + (a * math.sqrt(0.5)).erf())


def _gelu_slope(a: Any) -> Any:
    return _normal_cdf(a) + a * (-0.5 * a * a).exp() / math.sqrt(2 * math.pi)


def _gelu_inner(a: Any) -> Any:
    return (math.sqrt(2 / math.pi) * (a + 0.044715 * a**3)).tanh()


def _gelu_tanh_slope(a: Any) -> Any:
    inner, inner_slope = _gelu_inner(a), math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * a * a)
    return 0.5 * (1 + inner) + 0.5 * a * (1 - inner * inner) * inner_slope


def _checked_index(index: Any, size: Any) -> Any:
    if index.device.type == "cpu" and ((index < 0) | (index >= size)).any():
        raise IndexError("Target is out of bounds.")
    return index


# A value above 2 to the first power is scaled by 2 to the second, and a smaller one than all by the
# largest. It is then within 2^40 of 1, so the squares of differences and their sums stay in range.
UNIT_SCALES = ((-70, 50), (-20, 0), (30, -50), (80, -100))
LARGEST_SCALE = 110
# If less than this share of a difference is left, it is only the rounding of two long sums.
CANCELLED = 2**-10


def _unit_scale() -> Op:
    def reference(a: Any) -> Any:
        scale = a.new_full((), 2.0**LARGEST_SCALE)
        for bound, power in UNIT_SCALES:
            scale = scale.where(~(a.abs() > 2.0**bound), 2.0**power)
        return scale

    expression = f"Real{{}} + 0x1p{LARGEST_SCALE}f"
    for bound, power in UNIT_SCALES:
        expression = f"v_abs(a) > 0x1p{bound}f ? 0x1p{power}f : {expression}"
    return Op("unit_scale", 1, expression, None, reference, rare=True, doubles=None)


def _corrected_mean(guess: Any, total: Any, share: Any) -> Any:
    """``total`` sums the deviations from the guess. It is NaN if the guess is infinite."""
    return guess.where(total.isnan(), guess + total * share)


def _corrected_squares(squares: Any, total: Any, share: Any) -> Any:
    """About the mean, from those about a guess. Where they are infinite they stay so."""
    excess = (total * share * total).clamp(max=2.0**127)
    return (squares - excess).where(~(squares - excess <= excess * CANCELLED), 0)


def _casts() -> Iterator[Op]:
    """Each leaves a register with a value that the dtype can hold."""
    for dtype in DTYPES.values():
        if dtype.is_reduced:
            call, is_only_moved = f"v_round<KIND_{dtype.name.upper()}>(a)", not dtype.has_arithmetic
            yield Op(f"round_{dtype}", 1, call, doubles=None, keeps_nans=is_only_moved)
    yield Op("to_float32", 1, None, "float(a)", result=FLOAT32, doubles="float(a)")
    exact = functools.partial(Op, keeps_nans=True)
    yield exact("to_float64", 1, "double(a)", "double(a)", result=FLOAT64, doubles=None)
    yield exact("bits_of_float32", 1, "Int(int(bits_of(a)))", result=INT32, doubles=None)
    yield exact("bits_of_float64", 1, None, result=INT64, doubles="to_word(a)")
    yield exact("float32_from_bits", 1, None, "from_word<float>(a)", result=FLOAT32)
    yield exact("float64_from_bits", 1, None, "from_word<double>(a)", result=FLOAT64)
    for dtype in DTYPES.values():
        if dtype.is_integer:
            wrap = None if dtype is INT.dtype else f"wrap<KIND_{dtype.name.upper()}>(a)"
            yield Op(f"to_{dtype}", 1, dtype.from_float, wrap, result=dtype)


RARE_FUNCTIONS = (
    *("expm1", "exp2", "log1p", "log2", "log10", "erfc"),
    *(f"{a}{name}{h}" for name in ("sin", "cos") for a in ("", "a") for h in ("", "h")),
    *("tan", "atan", "atanh"),
)

_TABLE = (
    Op("add", 2, "a + b", "a + b", _method("add"), commutative=True, direct=True),
    Op("sub", 2, "a - b", "a - b", _method("sub"), direct=True),
    Op("mul", 2, "a * b", "a * b", _method("mul"), ("mul.Tensor", "mul.Scalar"), commutative=True,
       direct=True),
    Op("div", 2, "a / b", None, _method("div"), ("div.Tensor", "div.Scalar"), costly=True),
    Op("pow", 2, "v_pow(a, b)", "v_pow(a, b)", _method("pow"), ("pow.Tensor_Tensor", "pow.Scalar"),
       costly=True, rare=True),
    _division("floor_div", _method("floor_divide"), "floor_divide.default"),
    _division("trunc_div", lambda a, b: a.div(b, rounding_mode="trunc")),
    _division("remainder", _method("remainder"), "remainder.Tensor", "remainder.Scalar"),
    _division("fmod", _method("fmod"), "fmod.Tensor", "fmod.Scalar"),
    _extremum("maximum", ">", direct=True),
    _extremum("minimum", "<"),
    _comparison("eq", "=="),
    _comparison("ne", "!="),
    _comparison("lt", "<"),
    _comparison("le", "<="),
    _comparison("gt", ">"),
    _comparison("ge", ">="),
    _bitwise("and", "a * b", "&"),
    _bitwise("or", "a > b ? a : b", "|"),
    _bitwise("xor", "a != b ? 1.0f : 0.0f", "^"),
    Op("not", 1, "1.0f - a", "~a", _method("bitwise_not"), ("bitwise_not.default",),
       doubles=None),
    _shift("left", "b < 0 || b > 63 ? 0 : Int((unsigned long long)a << b)"),
    _shift("right", "a >> (b < 0 || b > 63 ? 63 : b)"),
    Op("where", 3, "a != 0.0f ? b : c", "a != 0 ? b : c", lambda a, b, c: b.where(a, c),
       keeps_nans=True),
    _unary("neg", "-a", "-a", keeps_nans=True),
    _unary("abs", "v_abs(a)", "a < 0 ? -a : a", keeps_nans=True),
    _unary("reciprocal", "1.0f / a", costly=True),
    *map(_rounding, ("floor", "ceil", "trunc", "round")),
    Op("sqrt", 1, "v_sqrt(a)", None, _method("sqrt"), costly=True),
    *map(_library, ("rsqrt", "exp", "log", "tanh", "sigmoid", "erf")),
    *(_library(name, rare=True) for name in RARE_FUNCTIONS),
    Op("atan2", 2, "v_atan2(a, b)", None, _method("atan2"), ("atan2.default",), costly=True,
       rare=True),
    Op("copysign", 2, "v_copysign(a, b)", None, _method("copysign"),
       ("copysign.Tensor", "copysign.Scalar"), rare=True, keeps_nans=True),
    _activation("silu", lambda a: a * a.sigmoid(), "silu.default"),
    _activation("silu_slope", lambda a: a.sigmoid() * (1 + a * (1 - a.sigmoid()))),
    _activation("gelu", lambda a: a * _normal_cdf(a)),
    _activation("gelu_slope", _gelu_slope),
    _activation("gelu_tanh", lambda a: 0.5 * a * (1 + _gelu_inner(a))),
    _activation("gelu_tanh_slope", _gelu_tanh_slope),
    Op("checked_index", 2, None, "v_checked_index(a, b)", _checked_index, checks_integers=True),
    # The steps of a variance.
    Op("max_abs", 2, "v_max_abs(a, b)", None, lambda a, b: a.abs().maximum(b.abs()), rare=True,
       doubles=None),
    _unit_scale(),
    Op("corrected_mean", 3, "b != b ? a : a + b * c", None, _corrected_mean, rare=True),
    Op("corrected_squares", 3, f"v_corrected_squares(a, b * c * b, {CANCELLED}f)", None,
       _corrected_squares, rare=True, doubles=None),
    # Compounds save a dispatch. They round after each step, so they change no result.
    Op("mul_add", 3, "a * b + c", rare=True, fuses=("mul", "add")),
    Op("mul_mul", 3, "a * b * c", rare=True, fuses=("mul", "mul")),
    Op("mul_sub", 3, "a * b - c", rare=True, fuses=("mul", "sub")),
    Op("sub_mul", 3, "(a - b) * c", rare=True, fuses=("sub", "mul")),
    Op("copy", 1, "a", "a", keeps_nans=True),
    *_casts(),
)  # fmt: skip

OPS = {op.name: op for op in _TABLE}


@dataclass(frozen=True)
class Reduction:
    name: str
    combine: str
    """The elementwise op that joins two partial results."""
    identities: dict[RegisterType, float]
    reference: Callable[..., Any]
    """The meaning, over a torch tensor and dims, which are kept."""


def _reduction(name: str, combine: str, float_identity: float, int_identity: int) -> Reduction:
    identities = {FLOAT: float_identity, INT: int_identity, DOUBLE: float_identity}

    def reference(a: Any, dims: tuple[int, ...]) -> Any:
        if name == "prod":  # It takes one dim at a time.
            return functools.reduce(lambda rest, dim: rest.prod(dim, True), dims, a)
        return getattr(a, name)(dims, True)

    return Reduction(name, combine, identities, reference)


REDUCTIONS = {
    reduction.name: reduction
    for reduction in (
        _reduction("sum", "add", 0.0, 0),
        _reduction("prod", "mul", 1.0, 1),
        _reduction("amax", "maximum", -math.inf, -(2**63)),
        _reduction("amin", "minimum", math.inf, 2**63 - 1),
        Reduction("peak", "max_abs", {FLOAT: 0.0}, lambda a, dims: a.abs().amax(dims, True)),
    )
}
