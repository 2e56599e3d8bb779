"""Writes ``tables.h``, which gives the machines the bytecode format and the op and dtype tables.

A table is a macro that calls ``X`` for each row. The build hook loads this file without torch.
"""

import ctypes
import functools
import struct
import zlib
from collections.abc import Iterable
from typing import Any

from .._ir.dtypes import (
    DOUBLE,
    DTYPES,
    FLOAT,
    RAW_BITS,
    READINGS,
    REGISTER_TYPES,
    DType,
    RegisterType,
)
from .._ir.ops import OPS, REDUCTIONS
from . import bytecode
from .bytecode import (
    ELEMENTWISE_VARIANTS,
    REDUCTION_VARIANTS,
    Flag,
    Mode,
    Variant,
    is_read_directly,
)

FILE_NAME = "tables.h"

_LIMITS = ("MAX_AXES", "MAX_OPERANDS", "MAX_CONSTANTS", "MAX_INSTRUCTIONS", "KIND_SHIFT")
_C_TYPES = {
    ctypes.c_ubyte: "unsigned char",
    ctypes.c_short: "short",
    ctypes.c_ushort: "unsigned short",
    ctypes.c_int: "int",
    ctypes.c_uint: "unsigned",
    ctypes.c_longlong: "Int",
}


@functools.cache
def header_text() -> str:
    lines = [
        "#pragma once",
        "using Int = long long;",
        *(f"constexpr int {name} = {getattr(bytecode, name)};" for name in _LIMITS),
        _enumeration("Mode", "MODE", [(mode.name, mode) for mode in Mode]),
        _enumeration("Flag", "FLAG", [(flag.name or "", flag) for flag in Flag]),
        _enumeration("Kind", "KIND", [(k.name, n) for k, n in bytecode.KIND_NUMBERS.items()]),
        _enumeration("Opcode", "OP", bytecode.OPCODES.items()),
        _enumeration("Type", "TYPE", [(t.dtype_name, n) for n, t in enumerate(REGISTER_TYPES)]),
        f"constexpr int TYPE_COUNT = {len(REGISTER_TYPES)};",
        f'static_assert({len(bytecode.KINDS)} << KIND_SHIFT <= 1 << 16, "too many kinds");',
        *map(_struct, bytecode.RECORDS),
        *_dtype_tables(),
        *_op_tables(),
    ]
    return "\n".join(lines) + "\n"


def header_digest() -> int:
    """An extension that was built from other tables would run other ops."""
    return zlib.crc32(header_text().encode())


def _enumeration(name: str, prefix: str, members: Iterable[tuple[str, int]]) -> str:
    listed = ", ".join(f"{prefix}_{member.upper()} = {int(value)}" for member, value in members)
    return f"enum {name} : int {{ {listed} }};"


def _table(name: str, rows: Iterable[Iterable[object]]) -> str:
    calls = [f"X({', '.join(map(str, row))})" for row in rows]
    return " \\\n  ".join([f"#define {name}(X)", *calls])


def _c_name(kind: Any) -> str:
    return _C_TYPES.get(kind) or kind.__name__.removesuffix("Record")


def _struct(record: Any) -> str:
    members = []
    for name, kind in record._fields_:
        if issubclass(kind, ctypes.Array):
            members.append(f"{_c_name(kind._type_)} {name}[{kind._length_}];")
        else:
            members.append(f"{_c_name(kind)} {name};")
    name, size = _c_name(record), ctypes.sizeof(record)
    base = "" if record.__base__ is ctypes.Structure else f" : {_c_name(record.__base__)}"
    declaration = f"struct {name}{base} {{ {' '.join(members)} }};"
    return f'{declaration}\nstatic_assert(sizeof({name}) == {size}, "{name} is padded");'


def _dtype_tables() -> list[str]:
    def row(dtype: DType) -> tuple[object, ...]:
        held_as = dtype.register.c_type
        return dtype.name.upper(), dtype.size, dtype.stored_as, held_as, dtype.load, dtype.store

    stored = (*DTYPES.values(), *RAW_BITS.values())
    in_floats = [dtype for dtype in stored if dtype.register is FLOAT]
    return [
        _table("DVM_TYPES", [(t.dtype_name.upper(), t.c_type) for t in REGISTER_TYPES]),
        _table("DVM_DTYPES", map(row, (*stored, *READINGS))),
        _table("DVM_READINGS", [(d.name.upper(), *f[:2], f.sign_bit) for d, f in READINGS.items()]),
        _table("DVM_FLOAT_DTYPES", [(dtype.name.upper(),) for dtype in in_floats]),
    ]


def _op_tables() -> list[str]:
    def elementwise(variant: Variant) -> tuple[object, ...]:
        op, operands = OPS[variant.op], variant.operands
        types = operands.c_type, op.result_type(operands).c_type
        is_long = str(op.costly or op.checks_integers).lower()
        return f"OP_{variant.name.upper()}", op.arity, *types, op.expression(operands), is_long

    def common(variant: Variant) -> tuple[object, ...]:
        op = OPS[variant.op]
        return variant.name.upper(), op.arity, str(op.costly).lower(), op.floats

    def reduction(variant: Variant) -> tuple[object, ...]:
        row, operands, name = REDUCTIONS[variant.op], variant.operands, variant.name.upper()
        identity = _literal(row.identities[operands], operands)
        combine = OPS[row.combine].expression(operands)
        return f"OP_FOLD_{name}", f"OP_FINISH_{name}", operands.c_type, identity, combine

    def direct_rows() -> Iterable[tuple[object, ...]]:
        readable = [dtype.name.upper() for dtype in DTYPES.values() if is_read_directly(dtype)]
        for op in OPS.values():
            if op.direct:
                for kind in (*readable, "NARROW", "CONSTANT"):
                    yield Variant(op.name, FLOAT).name.upper(), kind, op.floats

    floats = [variant for variant in ELEMENTWISE_VARIANTS if variant.is_all(FLOAT)]
    in_vectors = floats + [variant for variant in ELEMENTWISE_VARIANTS if variant.is_all(DOUBLE)]
    others = [variant for variant in ELEMENTWISE_VARIANTS if variant not in in_vectors]
    nan_keepers = [variant for variant in ELEMENTWISE_VARIANTS if OPS[variant.op].keeps_nans]
    return [
        _table("DVM_VECTOR_OPS", map(elementwise, in_vectors)),
        _table("DVM_SCALAR_OPS", map(elementwise, others)),
        "#define DVM_OPS(X) DVM_VECTOR_OPS(X) DVM_SCALAR_OPS(X)",
        _table("DVM_NAN_KEEPERS", [(f"OP_{v.name.upper()}",) for v in nan_keepers]),
        _table("DVM_COMMON_OPS", [common(v) for v in floats if not OPS[v.op].rare]),
        _table("DVM_DIRECT_OPS", direct_rows()),
        _table("DVM_REDUCTIONS", map(reduction, REDUCTION_VARIANTS)),
    ]


def _literal(number: float, register: RegisterType) -> str:
    """Through its bits, as C has no literal for an infinity or for the least integer."""
    (word,) = struct.unpack("<Q", struct.pack(register.layout, number))
    return f"from_word<{register.c_type}>(Int({word}ull))"
