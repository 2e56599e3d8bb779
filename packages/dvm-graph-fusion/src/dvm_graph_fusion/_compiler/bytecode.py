"""The bytecode format. ``header.py`` declares it to the machines, so it is written only here.

The build hook loads this file without torch.
"""

import ctypes
import enum
from ctypes import c_int, c_longlong, c_short, c_ubyte, c_uint, c_ushort
from typing import Any, ClassVar, NamedTuple

from .._ir.dtypes import DTYPES, RAW_BITS, READINGS, REGISTER_TYPES, DType, RegisterType
from .._ir.ops import OPS, REDUCTIONS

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


class Place(enum.Enum):
    """The kinds of operand and register that are not a dtype."""

    NONE = enum.auto()
    ACCUMULATOR = enum.auto()
    POSITION = enum.auto()
    """An operand that reads no memory and yields its own offset."""
    NARROW = enum.auto()
    CONSTANT = enum.auto()


Kind = DType | Place
KINDS: tuple[Kind, ...] = (
    *(Place.NONE, Place.ACCUMULATOR),
    *DTYPES.values(),
    *READINGS,
    *RAW_BITS.values(),
    *(Place.POSITION, Place.NARROW, Place.CONSTANT),
)
KIND_NUMBERS = {kind: number for number, kind in enumerate(KINDS)}
KIND_SHIFT = 10
"""A register is encoded in 16 bits, as ``kind << KIND_SHIFT | number``."""


class Flag(enum.IntFlag):
    NARROW = 1
    """One value for the whole tile row, not one for each lane."""
    ONCE = 2
    """A store that does not vary along the reduced axes."""
    WAIT = 4
    """The last load of a batch."""
    WORDS = 8
    """An elementwise op that reads or writes integers or doubles."""
    ACROSS = 16
    """A sum along the lanes, in column mode, that each lane gets at once."""


NO_FLAGS = Flag(0)


class Variant(NamedTuple):
    """An op for one type of operand."""

    op: str
    operands: RegisterType

    @property
    def name(self) -> str:
        return f"{self.op}_{self.operands.suffix}"

    def is_all(self, held_as: RegisterType) -> bool:
        """Of an elementwise op. Only those that are all float use the accumulator."""
        return self.operands is held_as and OPS[self.op].result_type(held_as) is held_as


def is_read_directly(dtype: DType) -> bool:
    """Whether the op table's ``direct`` ops take a load of this dtype without a copy."""
    return dtype.is_reduced and dtype.size == 2 and dtype.name in DTYPES


ELEMENTWISE_VARIANTS = [
    Variant(op.name, operands)
    for operands in REGISTER_TYPES
    for op in OPS.values()
    if op.expression(operands)
]
REDUCTION_VARIANTS = [
    Variant(reduction.name, operands)
    for operands in REGISTER_TYPES
    for reduction in REDUCTIONS.values()
    if operands in reduction.identities
]

OPCODE_NAMES = (
    *("load", "store", "loop", "end"),
    *(f"{step}_{variant.name}" for step in ("fold", "finish") for variant in REDUCTION_VARIANTS),
    *(variant.name for variant in ELEMENTWISE_VARIANTS),
)
OPCODES = {name: code for code, name in enumerate(OPCODE_NAMES)}


class Register(NamedTuple):
    kind: Kind
    number: int = 0

    def encode(self) -> int:
        return KIND_NUMBERS[self.kind] << KIND_SHIFT | self.number

    def __str__(self) -> str:
        match self.kind:
            case Place.ACCUMULATOR:
                return "acc"
            case Place.NARROW:
                return f"n{self.number}"
            case Place.CONSTANT:
                return f"k{self.number}"
        return f"r{self.number}:{self.kind}"


ACCUMULATOR = Register(Place.ACCUMULATOR)


class Instruction(NamedTuple):
    name: str
    result: Register | None = None
    sources: tuple[Register, ...] = ()
    operand: int | None = None
    """Of a load or a store."""
    flags: Flag = NO_FLAGS

    def encode(self) -> "InstructionRecord":
        result = self.result.encode() if self.result else 0
        sources = [source.encode() for source in self.sources]
        record = InstructionRecord(OPCODES[self.name], self.flags, result, *sources)
        if self.operand is not None:
            record.b = self.operand
        return record

    def __str__(self) -> str:
        operands = [str(source) for source in self.sources]
        if self.operand is not None:
            operands.append(f"operand{self.operand}")
        text = f"{self.name} {', '.join(operands)}".rstrip()
        flags = "".join(f" .{(flag.name or '').lower()}" for flag in self.flags)
        return (f"{self.result} = " if self.result else "") + text + flags


class InstructionRecord(ctypes.Structure):
    """For a load or a store, ``b`` is the operand."""

    _fields_ = tuple((name, c_ushort) for name in ("opcode", "flags", "result", "a", "b", "c"))


class DividerRecord(ctypes.Structure):
    """Divides numbers below 2^31: (high half of n * magic + n) >> shift."""

    _fields_ = (("magic", c_uint), ("shift", c_uint))


class OperandRecord(ctypes.Structure):
    _fields_ = (
        ("address", c_longlong),  # in a plan, an offset in elements; at launch, a pointer
        ("buffer", c_short),
        ("kind", c_ubyte),
        # If this is not 0, each element is further on by that operand's element times the stride.
        ("index", c_ubyte),
        ("index_size", c_int),
        ("index_stride", c_int),
        ("split_stride", c_int),
        ("lane_stride", c_longlong),
        ("strides", c_longlong * MAX_AXES),
    )


class FrameRecord(ctypes.Structure):
    """What a kernel works on."""

    _fields_: ClassVar[Any] = (
        ("mode", c_int),
        ("row_rank", c_int),  # axes before this one are kept, and the rest are reduced
        ("rank", c_int),
        ("tile_lanes", c_int),
        ("tile_rows", c_int),
        ("splits", c_int),
        ("elements", c_int),  # of each thread
        ("vector", c_int),
        ("grain", c_int),
        ("operand_count", c_int),
        ("lanes", c_longlong),
        ("sizes", c_longlong * MAX_AXES),
        # The verifier fills in these six.
        ("segments", c_longlong),  # tiles along the lane axis
        ("rows", c_longlong),  # points of the kept outer axes
        ("loops", c_longlong),  # points of the reduced outer axes
        ("rounds", c_longlong),  # tiles that a loop walks
        ("by_segments", DividerRecord),
        ("by_size", DividerRecord * MAX_AXES),
        ("operands", OperandRecord * MAX_OPERANDS),
        ("constants", c_longlong * MAX_CONSTANTS),  # a float is in the low half
    )


class KernelRecord(FrameRecord):
    _fields_ = (
        ("registers", c_int),
        ("narrow_registers", c_int),
        ("constant_count", c_int),
        ("instruction_count", c_int),
        ("constant_types", c_ubyte * MAX_CONSTANTS),
        ("constant_arguments", c_short * MAX_CONSTANTS),  # the one that sets it at launch, or -1
        ("code", InstructionRecord * MAX_INSTRUCTIONS),
    )


RECORDS = (InstructionRecord, DividerRecord, OperandRecord, FrameRecord, KernelRecord)
