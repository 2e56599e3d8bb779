"""The part of a kernel's bytecode that holds for every shape."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..._ir.dtypes import REGISTER_TYPES, RegisterType
from ..._ir.sizes import evaluate
from ..._lazy import cached_property
from ..bytecode import Instruction, KernelRecord
from ..kernel import Node


@dataclass(frozen=True)
class Code:
    instructions: tuple[Instruction, ...]
    constants: tuple[Node, ...]
    registers: int
    narrow_registers: int

    def record(self, args: Sequence[Any]) -> KernelRecord:
        """A new record with the instructions and the constants filled in."""
        record = KernelRecord.from_buffer_copy(self._without_sizes)
        for number, node in self._sizes:
            record.constants[number] = _word(evaluate(node.attr, args), node.type)
        return record

    @cached_property
    def _sizes(self) -> list[tuple[int, Node]]:
        return [(number, node) for number, node in enumerate(self.constants) if node.op == "size"]

    @cached_property
    def _without_sizes(self) -> KernelRecord:
        record = KernelRecord(
            registers=self.registers,
            narrow_registers=self.narrow_registers,
            constant_count=len(self.constants),
            instruction_count=len(self.instructions),
            code=tuple(instruction.encode() for instruction in self.instructions),
        )
        for number, node in enumerate(self.constants):
            record.constant_types[number] = REGISTER_TYPES.index(node.type)
            record.constant_arguments[number] = node.attr if node.op == "scalar" else -1
            if node.op == "constant":
                record.constants[number] = _word(node.attr, node.type)
        return record

    def __str__(self) -> str:
        constants = [f"k{n} = {node.op} {node.attr}" for n, node in enumerate(self.constants)]
        return "\n".join([*constants, *map(str, self.instructions)])


def _word(number: int | str, held_as: RegisterType) -> int:
    return struct.unpack("<q", struct.pack(held_as.layout, held_as.number(number)))[0]
