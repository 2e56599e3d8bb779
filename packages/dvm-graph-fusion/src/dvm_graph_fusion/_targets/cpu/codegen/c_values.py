"""C's conversions and operators, on vectors whose every lane is a C scalar."""

from typing import NamedTuple

from .c_syntax import UntranslatableError
from .writer import Value, Writer


class CType(NamedTuple):
    element: str
    """LLVM's."""
    bits: int
    is_signed: bool = True

    @property
    def is_floating(self) -> bool:
        return self.element in ("float", "double")


def _integer(bits: int, is_signed: bool) -> CType:
    return CType(f"i{bits}", bits, is_signed)


TYPES = {
    "bool": _integer(1, False),
    "signed char": _integer(8, True),
    "unsigned char": _integer(8, False),
    "short": _integer(16, True),
    "unsigned short": _integer(16, False),
    "int": _integer(32, True),
    "unsigned": _integer(32, False),
    "Int": _integer(64, True),
    "unsigned long long": _integer(64, False),
    "float": CType("float", 32),
    "double": CType("double", 64),
}
BOOL, INT, FLOAT, DOUBLE = (TYPES[name] for name in ("bool", "int", "float", "double"))

_TESTS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_FLOAT_OPCODES = {"+": "fadd", "-": "fsub", "*": "fmul", "/": "fdiv"}
# No division: both sides of a choice are computed, and it could trap.
_INTEGER_OPCODES = {"+": "add", "-": "sub", "*": "mul", "&": "and", "|": "or", "^": "xor"}


class Typed(NamedTuple):
    type: CType
    value: Value
    has_stray_nans: bool = False
    """Where it is a NaN, the interpreter has the standard one."""
    compared_as: Value | None = None
    """The same but for the bits of NaNs, and cheaper."""
    truth: Value | None = None
    """It is 1 where this holds, and 0 elsewhere."""


class Operators:
    def __init__(self, writer: Writer) -> None:
        self.writer = writer

    def constant(self, type: CType, number: float) -> Typed:
        return Typed(type, self.writer.constant(type.element, number))

    def number(self, text: str) -> Typed:
        is_hex = text.startswith("0x")
        if "p" in text if is_hex else "." in text or "e" in text:
            digits = text.removesuffix("f")
            number = float.fromhex(digits) if is_hex else float(digits)
            return self.constant(DOUBLE if digits == text else FLOAT, number)
        digits = text.removesuffix("u")
        type = INT if digits == text else TYPES["unsigned"]
        if not (is_hex or digits.isdigit()) or int(digits, 0) >> type.bits - type.is_signed:
            raise UntranslatableError(f"the number {text}")
        return self.constant(type, int(digits, 0))

    def convert(self, a: Typed, type: CType) -> Typed:
        if a.type == type:
            return a
        if type == BOOL:
            return self.binary("!=", a, self.constant(a.type, 0))
        if a.truth:
            a = Typed(BOOL, a.truth)
        if a.type.is_floating and type.is_floating:
            opcode = "fpext" if type.bits > a.type.bits else "fptrunc"
        elif a.type.is_floating:
            opcode = "fptosi" if type.is_signed else "fptoui"
        elif type.is_floating:
            opcode = "sitofp" if a.type.is_signed else "uitofp"
        elif type.bits < a.type.bits:
            opcode = "trunc"
        else:
            opcode = "sext" if a.type.is_signed else "zext"
        value = self.writer.cast(opcode, a.value, self.writer.vector(type.element))
        return Typed(type, value, truth=a.value if a.type == BOOL else None)

    def reinterpret(self, a: Typed, type: CType) -> Typed:
        if a.type.bits != type.bits:
            raise UntranslatableError("a cast between vectors with other lanes")
        return Typed(type, self.writer.cast("bitcast", a.value, self.writer.vector(type.element)))

    def unary(self, symbol: str, a: Typed) -> Typed:
        if symbol == "!":
            return self.binary("==", a, self.constant(a.type, 0))
        if a.type.is_floating:
            return Typed(a.type, self.writer.emit(a.value.type, f"fneg {a.value}"))
        if symbol == "~":
            return self.binary("^", a, self.constant(INT, -1))
        return self.binary("-", self.constant(INT, 0), a)

    def binary(self, symbol: str, a: Typed, b: Typed) -> Typed:
        if symbol in ("&&", "||"):
            symbol, a, b = symbol[0], self.convert(a, BOOL), self.convert(b, BOOL)
        if a.type == b.type == BOOL and symbol in ("&", "|", "^"):
            return Typed(BOOL, self.writer.binary(_INTEGER_OPCODES[symbol], a.value, b.value))
        if symbol == "!=" and a.truth and b.value == self.constant(b.type, 0).value:
            return Typed(BOOL, a.truth)
        type = _common(a.type, a.type if symbol in ("<<", ">>") else b.type)
        a, b = self.convert(a, type), self.convert(b, type)
        if symbol in _TESTS:
            left, right = a.compared_as or a.value, b.compared_as or b.value
            return Typed(BOOL, self.writer.compare(_test(symbol, type), left, right))
        shifts = {"<<": "shl", ">>": "ashr" if type.is_signed else "lshr"}
        opcodes = _FLOAT_OPCODES if type.is_floating else _INTEGER_OPCODES | shifts
        if symbol not in opcodes:
            raise UntranslatableError(f"{symbol} on {type.element}")
        return Typed(type, self.writer.binary(opcodes[symbol], a.value, b.value))

    def choose(self, condition: Typed, a: Typed, b: Typed) -> Typed:
        type = a.type if a.type == b.type else _common(a.type, b.type)
        holds = self.convert(condition, BOOL).value
        a, b = self.convert(a, type), self.convert(b, type)
        is_test = (a, b) == (self.constant(type, 1), self.constant(type, 0))
        chosen = self.writer.select(holds, a.value, b.value)
        return Typed(type, chosen, truth=holds if is_test else None)

    def with_standard_nans(self, a: Typed) -> Typed:
        if not a.has_stray_nans:
            return a
        is_nan = self.writer.compare("fcmp uno", a.value, a.value)
        standard = self.writer.select(is_nan, self.constant(a.type, float("nan")).value, a.value)
        return Typed(a.type, standard, compared_as=a.value)


def _common(a: CType, b: CType) -> CType:
    return max(a, b, INT, key=lambda type: (type.is_floating, type.bits, not type.is_signed))


def _test(symbol: str, type: CType) -> str:
    if type.is_floating:
        return f"fcmp {'u' if symbol == '!=' else 'o'}{_TESTS[symbol]}"
    sign = "" if symbol in ("==", "!=") else "s" if type.is_signed else "u"
    return f"icmp {sign}{_TESTS[symbol]}"
