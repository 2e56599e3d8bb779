"""The dtype table. The operand kinds of the bytecode, the casts, and both machines' loads and
stores are built from it. The build hook loads this file without torch.
"""

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

from .errors import DeclinedError


@dataclass(frozen=True, eq=False)
class RegisterType:
    """What a machine computes in."""

    dtype_name: str
    """The dtype that holds just the same values."""
    c_type: str
    suffix: str
    """Of its opcodes, as in ``add_f``."""
    layout: str
    """The ``struct`` format of a constant's eight bytes."""
    number: type[float] | type[int]

    @property
    def dtype(self) -> "DType":
        return DTYPES[self.dtype_name]


FLOAT = RegisterType("float32", "float", "f", "<f4x", float)
INT = RegisterType("int64", "Int", "i", "<q", int)
DOUBLE = RegisterType("float64", "double", "d", "<d", float)
REGISTER_TYPES = (FLOAT, INT, DOUBLE)


class Category(enum.IntEnum):
    """In the order of type promotion."""

    BOOL = 0
    INTEGER = 1
    FLOATING = 2


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """``load``, ``store`` and ``from_float`` are C expressions over one value, ``a``."""

    name: str
    """torch's."""
    category: Category
    size: int
    stored_as: str
    """The C type of an element in memory."""
    register: RegisterType
    load: str = "a"
    """From memory to a register."""
    store: str = "a"
    """From a register to memory: it rounds, or wraps."""
    from_float: str | None = None
    """For an integer dtype: from a float to a register, as eager casts."""

    @property
    def is_floating(self) -> bool:
        return self.category == Category.FLOATING

    @property
    def is_integer(self) -> bool:
        return self.category == Category.INTEGER

    @property
    def is_reduced(self) -> bool:
        """A float with less precision than its register, as the 16-bit ones have."""
        return self.is_floating and self is not self.register.dtype

    @property
    def has_arithmetic(self) -> bool:
        """Eager only moves and casts the floats of one byte."""
        return not (self.is_floating and self.size == 1)

    @property
    def computed_in(self) -> "DType":
        """The dtype of arithmetic on it, in a program."""
        return self.register.dtype if self.is_reduced else self

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype_named, (self.name,)


_BOOL, _INTEGER, _FLOATING = Category

_TABLE = (
    DType("float32", _FLOATING, 4, "float", FLOAT),
    DType("bfloat16", _FLOATING, 2, "unsigned short", FLOAT, "from_bfloat16(a)", "to_bfloat16(a)"),
    DType("float16", _FLOATING, 2, "unsigned short", FLOAT, "from_float16(a)", "to_float16(a)"),
    DType("bool", _BOOL, 1, "unsigned char", FLOAT, "a ? 1.0f : 0.0f", "a != 0.0f"),
    DType("int32", _INTEGER, 4, "int", INT, from_float="v_to_int32(a)"),
    DType("int64", _INTEGER, 8, "Int", INT, from_float="v_to_int64(a)"),
    DType("uint8", _INTEGER, 1, "unsigned char", INT, from_float="(unsigned char)(v_to_int64(a))"),
    DType("int8", _INTEGER, 1, "signed char", INT, from_float="(signed char)(v_to_int32(a))"),
    DType("int16", _INTEGER, 2, "short", INT, from_float="short(v_to_int32(a))"),
    DType("float64", _FLOATING, 8, "double", DOUBLE),
    DType("float8_e4m3fn", _FLOATING, 1, "unsigned char", FLOAT, "from_e4m3(a)", "to_e4m3(a)"),
    DType("float8_e5m2", _FLOATING, 1, "unsigned char", FLOAT, "from_e5m2(a)", "to_e5m2(a)"),
)

DTYPES = {dtype.name: dtype for dtype in _TABLE}

FLOAT32, BFLOAT16, FLOAT16 = DTYPES["float32"], DTYPES["bfloat16"], DTYPES["float16"]
BOOL, INT32, INT64 = DTYPES["bool"], DTYPES["int32"], DTYPES["int64"]
FLOAT64, FLOAT8_E4M3 = DTYPES["float64"], DTYPES["float8_e4m3fn"]


class BitField(NamedTuple):
    """Some bits of a byte, as a whole number."""

    shift: int
    bits: int
    is_signed: bool

    @property
    def sign_bit(self) -> int:
        return self.is_signed << self.bits - 1

    def of(self, byte: int) -> int:
        return ((byte >> self.shift) % 2**self.bits ^ self.sign_bit) - self.sign_bit


def _reading(field: BitField) -> DType:
    name = f"{'' if field.is_signed else 'u'}int{field.bits}_at_{field.shift}"
    sign = field.sign_bit
    load = f"float(((a >> {field.shift} & {2**field.bits - 1}) ^ {sign}) - {sign})"
    return DType(name, _FLOATING, 1, "unsigned char", FLOAT, load, "0")


_FIELDS = [BitField(*bits, sign) for bits in ((0, 8), (0, 4), (4, 4)) for sign in (False, True)]
READINGS = {_reading(field): field for field in _FIELDS}
"""Not dtypes of tensors, but ways to load a byte or half of one straight into a float."""

RAW_BITS = {
    size: DType(
        f"bits{8 * size}",
        _FLOATING,
        size,
        stored,
        FLOAT,
        "as_float(unsigned(a) << 16)",
        "bits_of(a) >> 16",
    )
    for size, stored in ((1, "unsigned char"), (2, "unsigned short"))
}
"""By size, ways to move a narrow float that change no NaN, which may be packed data."""


def dtype_named(name: object) -> DType:
    """From a name or a ``torch.dtype``. Raises ``DeclinedError`` for one that has no row."""
    name = str(name).removeprefix("torch.")
    if name not in DTYPES:
        raise DeclinedError(f"dtype {name}")
    return DTYPES[name]
