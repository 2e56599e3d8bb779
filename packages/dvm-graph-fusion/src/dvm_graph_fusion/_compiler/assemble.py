"""Turns a listing into instructions: allocates registers and encodes. Needs no real shapes."""

import functools
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._ir.ops import ITEM_SIZES, OPS, REDUCTIONS
from .._ir.sizes import evaluate
from . import bytecode
from .bytecode import KIND_SHIFT, OPCODES, Flag, Instruction, Kind, Mode, Variant
from .kernel import CONSTANTS, Kernel, Node
from .listing import DIRECT_OPS, Step, listing, with_compounds, with_widened_loads

PLANE_BYTES = 16
"""A CUDA thread's registers are in shared memory, in planes of this many bytes."""


class Style(NamedTuple):
    mode: Mode
    looped: bool
    elements: int = 1
    """How many elements a CUDA thread holds; 1 for the CPU machine."""


@dataclass(frozen=True)
class Code:
    instructions: tuple[Instruction, ...]
    constants: tuple[Node, ...]
    registers: int
    narrow_registers: int

    def encode(self, args: Any) -> bytes:
        """The part of the bytecode that follows the operands."""
        if not self._sizes:
            return self._encoded
        encoded = bytearray(self._encoded)
        for offset, node in self._sizes:
            encoded[offset : offset + 8] = _word(evaluate(node.attr, args), node.is_int)
        return bytes(encoded)

    @functools.cached_property
    def _sizes(self) -> list[tuple[int, Node]]:
        numbered = enumerate(self.constants)
        return [(8 * n, node) for n, node in numbered if node.op == "size"]

    @functools.cached_property
    def _encoded(self) -> bytes:
        sources = [node.attr if node.op == "scalar" else -1 for node in self.constants]
        counts = bytecode.COUNTS.pack(
            self.registers,
            self.narrow_registers,
            len(self.constants),
            len(self.instructions),
            sum(node.is_int << number for number, node in enumerate(self.constants)),
            *sources,
            *[-1] * (bytecode.MAX_CONSTANTS - len(sources)),
        )
        words = [_word(n.attr if n.op == "constant" else 0, n.is_int) for n in self.constants]
        code = [bytecode.INSTRUCTION.pack(*instruction) for instruction in self.instructions]
        return (
            b"".join(words).ljust(8 * bytecode.MAX_CONSTANTS, b"\0")
            + counts
            + b"".join(code).ljust(bytecode.INSTRUCTION.size * bytecode.MAX_INSTRUCTIONS, b"\0")
        )

    def __str__(self) -> str:
        constants = [f"k{n} = {node.op} {node.attr}" for n, node in enumerate(self.constants)]
        return "\n".join([*constants, *map(str, self.instructions)])


def _word(number: Any, is_int: bool) -> bytes:
    return struct.pack("<q", int(number)) if is_int else struct.pack("<f4x", float(number))


def assemble(kernel: Kernel, style: Style) -> Code:
    prepared = with_widened_loads(kernel) if style.elements > 1 else with_compounds(kernel)
    return _Assembler(prepared, style).run()


class _Assembler:
    """On CUDA each wide float result is left in an accumulator, which saves most registers."""

    def __init__(self, kernel: Kernel, style: Style) -> None:
        self.kernel, self.nodes, self.style = kernel, kernel.nodes, style
        self.on_cuda = style.elements > 1
        self.steps = listing(kernel, style.looped)
        self.constants = [n for n, node in enumerate(self.nodes) if node.op in CONSTANTS]
        self.loads = [n for n, node in enumerate(self.nodes) if node.op == "load"]
        self.narrow = self._narrow_nodes() if self.on_cuda else set()
        if self.on_cuda:
            self._batch_loads()
        self.busy: dict[bool, set[int]] = {False: set(), True: set()}
        self.needed = {False: 0, True: 0}

    def _narrow_nodes(self) -> set[int]:
        if self.style.mode == Mode.ROW:
            return {n for n, is_wide in enumerate(self.kernel.wide) if not is_wide}
        narrow = set(self.constants)
        for position, node in enumerate(self.nodes):
            if node.op in OPS and narrow.issuperset(node.args):
                narrow.add(position)
        return narrow

    def _batch_loads(self) -> None:
        """Each block starts with all its loads, so that they are in flight together."""
        block, keys = 0, []
        for step in self.steps:
            is_marker = step.action in ("loop", "end")
            keys.append((block + is_marker, not self._is_load(step)))
            block += 2 * is_marker
        self.steps = [self.steps[at] for at in sorted(range(len(keys)), key=keys.__getitem__)]

    def _is_load(self, step: Step) -> bool:
        return step.action == "compute" and self.nodes[step.subject].op == "load"

    def _sources(self, step: Step) -> tuple[int, ...]:
        if step.action == "store":
            return (self.kernel.stores[step.subject].node,)
        if step.action == "finish":
            return (step.subject,)
        return self.nodes[step.subject].args if step.action in ("compute", "fold") else ()

    def _uses_accumulator(self, step: Step) -> bool:
        sources = self._sources(step)
        if not self.on_cuda or not sources or any(self.nodes[n].is_int for n in sources):
            return False
        if step.action == "compute":
            return step.subject not in self.narrow and not self.nodes[step.subject].is_int
        return step.action != "finish" and not self._is_narrow(step)

    def _is_narrow(self, step: Step) -> bool:
        if step.action == "store":
            once = not self.kernel.is_wide(self.kernel.stores[step.subject].access)
            return self.on_cuda and once and self.style.mode == Mode.ROW
        return step.action == "compute" and step.subject in self.narrow

    def _accumulated(self) -> list[int | None]:
        """For each step, the node that it may read from the accumulator."""
        held: int | None = None
        readable: list[int | None] = []
        for step in self.steps:
            uses, sources = self._uses_accumulator(step), self._sources(step)
            op = self.nodes[step.subject].op if step.action == "compute" else None
            # Only a first operand can be the accumulator; a square needs no second.
            first = sources[: 2 if op in DIRECT_OPS and OPS[op].commutative else 1]
            is_free = sources.count(held) == 1 or op == "mul"
            readable.append(held if uses and held in first and is_free else None)
            if step.action in ("loop", "end"):
                held = None
            elif uses and step.action == "compute":
                held = step.subject
            elif uses:
                held = self._sources(step)[0]
        return readable

    def _lifetimes(self, accumulated: list[int | None]) -> dict[int, int]:
        """For each step whose result needs a register, the last step that reads it."""
        ends = [at for at, step in enumerate(self.steps) if step.action == "end"]
        written: dict[int, int] = {}
        last_read: dict[int, int] = {}
        loop_start = None
        for at, step in enumerate(self.steps):
            for node in self._sources(step):
                if node != accumulated[at] and node not in self.constants:
                    outlives_loop = loop_start is not None and written[node] < loop_start
                    last_read[written[node]] = ends[0] if outlives_loop else at
            if step.action in ("compute", "fold"):
                written[step.subject] = at
            elif step.action == "loop":
                loop_start = at
            elif step.action == "end":
                loop_start, ends = None, ends[1:]
        return last_read

    def run(self) -> Code:
        accumulated = self._accumulated()
        last_read = self._lifetimes(accumulated)
        registers = {node: _register(Kind.CONSTANT, n) for n, node in enumerate(self.constants)}
        expiring: dict[int, list[int]] = {}
        instructions = []

        def allocate(at: int) -> None:
            register = registers[self.steps[at].subject] = self._take(self.steps[at].subject)
            expiring.setdefault(last_read[at], []).append(register)

        for at, step in enumerate(self.steps):
            sources = [
                _register(Kind.ACCUMULATOR) if node == accumulated[at] else registers[node]
                for node in self._sources(step)
            ]
            if step.action == "loop":
                # A running total must survive the whole body.
                for inner in range(at, self.steps.index(Step("end"), at)):
                    if self.steps[inner].action == "fold":
                        allocate(inner)
            elif at in last_read and not (step.action == "fold" and self.style.looped):
                allocate(at)
            elif step.action == "compute":
                registers[step.subject] = _register(Kind.ACCUMULATOR)
            instructions.append(self._instruction(at, sources, registers))
            # Freed only now, so that a result never overlaps what it is computed from.
            for register in expiring.pop(at, ()):
                self.busy[register >> KIND_SHIFT == Kind.NARROW] -= self._units(register)
        constants = tuple(self.nodes[node] for node in self.constants)
        return Code(tuple(instructions), constants, self.needed[False], self.needed[True])

    def _instruction(self, at: int, sources: list[int], registers: dict[int, int]) -> Instruction:
        step = self.steps[at]
        flags = Flag.NARROW * self._is_narrow(step)
        if step.action in ("loop", "end"):
            return Instruction(OPCODES[step.action])
        if step.action == "store":
            flags |= Flag.ONCE * (not self.kernel.is_wide(self.kernel.stores[step.subject].access))
            return Instruction(OPCODES["store"], flags, 0, sources[0], step.subject)
        node, result = self.nodes[step.subject], registers[step.subject]
        if node.op == "load":
            flags |= Flag.WAIT * (self.on_cuda and not self._is_load(self.steps[at + 1]))
            operand = len(self.kernel.stores) + self.loads.index(step.subject)
            return Instruction(OPCODES["load"], flags, result, 0, operand)
        name = Variant(node.op, self.nodes[node.args[-1]].is_int).name
        if node.op in REDUCTIONS:
            return Instruction(OPCODES[f"{step.action}_{name}"], flags, result, *sources)
        flags |= Flag.INTS * (node.is_int or self.nodes[node.args[-1]].is_int)
        if self.on_cuda and node.op in DIRECT_OPS and OPS[node.op].commutative:
            # The accumulator is cheapest as the first operand, and a single number as the second.
            sources[:2] = sorted(sources[:2], key=lambda register: register >> KIND_SHIFT)
        return Instruction(OPCODES[name], flags, result, *sources)

    def _take(self, position: int) -> int:
        node, is_narrow = self.nodes[position], position in self.narrow
        kind = Kind.NARROW if is_narrow else Kind.INT64 if node.is_int else Kind.FLOAT32
        if self.on_cuda and not is_narrow and node.op == "load" and node.attr.dtype in ITEM_SIZES:
            kind = Kind[node.attr.dtype.upper()]
        register = _register(kind)
        while self._units(register) & self.busy[is_narrow]:
            register += 1
        self.busy[is_narrow] |= self._units(register)
        self.needed[is_narrow] = max(self.needed[is_narrow], max(self._units(register)) + 1)
        return register

    def _units(self, register: int) -> set[int]:
        kind, first = divmod(register, 1 << KIND_SHIFT)
        if not self.on_cuda or kind == Kind.NARROW:
            return {first}
        size = ITEM_SIZES[Kind(kind).name.lower()] * self.style.elements
        return set(range(first, first - (-size // PLANE_BYTES)))


def _register(kind: Kind, number: int = 0) -> int:
    return kind << KIND_SHIFT | number
