"""The bytecode format. ``native/bytecode.h`` declares the same structs.

The build hook loads this file without torch, to write the machines' op header.
"""

import enum
import struct
from typing import NamedTuple

from .._ir.ops import INTS, OPS, REDUCTIONS

MAX_AXES = 6
MAX_OPERANDS = 20
MAX_CONSTANTS = 32
MAX_INSTRUCTIONS = 96


class Mode(enum.IntEnum):
    """What the lane axis is: the one that SIMD lanes, or neighbouring threads, run along."""

    ELEMENTWISE = 0
    ROW = 1
    """It is reduced."""
    COLUMN = 2
    """It is kept, and other axes are reduced."""


class Kind(enum.IntEnum):
    """The dtype of an operand or register, or another place that a value can be."""

    NONE = 0
    ACCUMULATOR = 1
    FLOAT32 = 2
    BFLOAT16 = 3
    FLOAT16 = 4
    BOOL = 5
    INT32 = 6
    INT64 = 7
    POSITION = 8
    NARROW = 9
    CONSTANT = 10


class Flag(enum.IntFlag):
    NARROW = 1
    """One value for the whole tile row, not one for each lane."""
    ONCE = 2
    """A store that does not vary along the reduced axes."""
    WAIT = 4
    """The last load of a batch."""
    INTS = 8
    """An elementwise op that reads or writes integers."""


KIND_SHIFT = 12

HEADER = struct.Struct(f"<10iq{MAX_AXES}q")
DERIVED_BYTES = 8 * (5 + MAX_AXES)
OPERAND = struct.Struct(f"<q2i{2 + MAX_AXES}q")
COUNTS = struct.Struct(f"<4iQ{MAX_CONSTANTS}h")
INSTRUCTION = struct.Struct("<6H")


class Variant(NamedTuple):
    """An op for one operand type."""

    op: str
    on_ints: bool

    @property
    def name(self) -> str:
        return f"{self.op}_{'i' if self.on_ints else 'f'}"


_ELEMENTWISE = [
    Variant(op.name, on_ints)
    for on_ints in (False, True)
    for op in OPS.values()
    if (op.ints if on_ints else op.floats)
]
_REDUCTIONS = [Variant(name, on_ints) for on_ints in (False, True) for name in REDUCTIONS]

OPCODE_NAMES = (
    *("load", "store", "loop", "end"),
    *(f"{step}_{variant.name}" for step in ("fold", "finish") for variant in _REDUCTIONS),
    *(variant.name for variant in _ELEMENTWISE),
)
OPCODES = {name: code for code, name in enumerate(OPCODE_NAMES)}


class Instruction(NamedTuple):
    """Registers are ``kind << KIND_SHIFT | number``. For a load or store, ``b`` is the operand."""

    opcode: int
    flags: int = 0
    result: int = 0
    a: int = 0
    b: int = 0
    c: int = 0

    def __str__(self) -> str:
        name = OPCODE_NAMES[self.opcode]
        touches_memory = name in ("load", "store")
        sources = (self.a,) if touches_memory else (self.a, self.b, self.c)
        operands = [_register_name(source) for source in sources if source]
        text = f"{name} {', '.join(operands + [f'operand{self.b}'] * touches_memory)}".rstrip()
        flags = "".join(f" .{(flag.name or '').lower()}" for flag in Flag(self.flags))
        return (f"{_register_name(self.result)} = " if self.result else "") + text + flags


def _register_name(register: int) -> str:
    kind, number = Kind(register >> KIND_SHIFT), register % (1 << KIND_SHIFT)
    named = {Kind.ACCUMULATOR: "acc", Kind.NARROW: f"n{number}", Kind.CONSTANT: f"k{number}"}
    return named.get(kind, f"r{number}:{kind.name.lower()}")


def op_header() -> str:
    """The C++ that gives both machines the enums, the limits and the op table."""

    def enumeration(name: str, prefix: str, members: dict[str, int]) -> str:
        listed = ", ".join(f"{prefix}{key.upper()} = {value}" for key, value in members.items())
        return f"enum {name} {{ {listed} }};"

    def elementwise(variant: Variant) -> str:
        op = OPS[variant.op]
        gives_int = variant.on_ints if op.result is None else op.result in INTS
        types = ["Int" if is_int else "float" for is_int in (variant.on_ints, gives_int)]
        expression = op.ints if variant.on_ints else op.floats
        traits = f"{str(op.costly).lower()}, {expression}"
        return f"X(OP_{variant.name.upper()}, {op.arity}, {types[0]}, {types[1]}, {traits})"

    def reduction(variant: Variant) -> str:
        row = REDUCTIONS[variant.op]
        bits = struct.unpack("<I", struct.pack("<f", row.float_identity))[0]
        identity = (
            f"Int({row.int_identity % 2**64}ull)" if variant.on_ints else f"as_float({bits}u)"
        )
        combine = OPS[row.combine].ints if variant.on_ints else OPS[row.combine].floats
        name, type_name = variant.name.upper(), "Int" if variant.on_ints else "float"
        return f"X(OP_FOLD_{name}, OP_FINISH_{name}, {type_name}, {identity}, {combine})"

    def table(name: str, rows: list[str]) -> str:
        return " \\\n  ".join([f"#define {name}(X)", *rows])

    limits = ("MAX_AXES", "MAX_OPERANDS", "MAX_CONSTANTS", "MAX_INSTRUCTIONS", "KIND_SHIFT")
    rows = [elementwise(variant) for variant in _ELEMENTWISE]
    pure_float = [row for row in rows if ", float, float, " in row]
    direct = [f"X({op.name.upper()}, {op.floats})" for op in OPS.values() if op.direct]
    lines = [
        "#pragma once",
        *(f"constexpr int {name} = {globals()[name]};" for name in limits),
        f"constexpr int OPCODE_COUNT = {len(OPCODES)};",
        enumeration("Mode", "MODE_", dict(Mode.__members__)),
        enumeration("Kind", "KIND_", dict(Kind.__members__)),
        enumeration("Flag", "FLAG_", dict(Flag.__members__)),
        enumeration("Opcode", "OP_", OPCODES),
        table("DVM_FLOAT_OPS", pure_float),
        table("DVM_INT_OPS", [row for row in rows if row not in pure_float]),
        table("DVM_DIRECT_OPS", direct),
        table("DVM_REDUCTIONS", [reduction(variant) for variant in _REDUCTIONS]),
    ]
    return "\n".join(lines) + "\n"
