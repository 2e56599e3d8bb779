"""Assembles for a machine that leaves each wide float result in an accumulator, as CUDA's does.

That saves most registers. A *narrow* register holds one value for all of a thread's elements.
"""

import math

from ..._ir.dtypes import FLOAT, DType
from ..._ir.ops import OPS
from ..._lazy import cached_property
from ..bytecode import KIND_NUMBERS, Flag, Instruction, Mode, Place, Register
from ..kernel import Kernel
from ..node_order import Step, listing, may_swap_operands, with_dot_products, with_widened_loads
from .assembler import Assembler

PLANE_BYTES = 16
"""A thread's wide registers are made of planes of this many bytes."""


class AccumulatorAssembler(Assembler):
    def prepared(self, kernel: Kernel) -> Kernel:
        if self.style.mode == Mode.ROW:
            kernel = with_dot_products(kernel)
        return with_widened_loads(kernel)

    def listed(self) -> list[Step]:
        """Each block starts with all its loads, so that they are in flight together."""
        steps: list[Step] = []
        others: list[Step] = []
        for step in listing(self.kernel, self.style.looped):
            if self._is_load(step):
                steps.append(step)
                continue
            others.append(step)
            if step.action in ("loop", "end"):
                steps += others
                others = []
        return steps + others

    def take_register(self, node: int) -> Register:
        if node in self._narrow_nodes:
            return Register(Place.NARROW, self.narrow_file.take())
        op, _, held_as, attr = self.nodes[node]
        # A load copies raw bytes, which are converted when they are used.
        dtype = attr.kind if op == "load" and isinstance(attr.kind, DType) else held_as.dtype
        planes = math.ceil(dtype.size * self.style.elements / PLANE_BYTES)
        return Register(dtype, self.wide_file.take(planes))

    def reads_accumulator(self, at: int, node: int) -> bool:
        return self._read_from_accumulator[at] == node

    def adapted(self, at: int, instruction: Instruction) -> Instruction:
        step, flags, sources = self.steps[at], instruction.flags, instruction.sources
        if self._is_narrow(step):
            flags |= Flag.NARROW
        if self._is_load(step) and not self._is_load(self.steps[at + 1]):
            flags |= Flag.WAIT
        if step.action == "compute" and may_swap_operands(self.nodes[step.subject].op):
            # The accumulator is cheapest as the first operand, and a single number as the second.
            sources = tuple(sorted(sources, key=lambda register: KIND_NUMBERS[register.kind]))
        return instruction._replace(flags=flags, sources=sources)

    @cached_property
    def _narrow_nodes(self) -> set[int]:
        if self.style.mode == Mode.ROW:
            return {node for node, is_wide in enumerate(self.kernel.wide) if not is_wide}
        narrow = set(self.constants)
        for position, node in enumerate(self.nodes):
            if node.op in OPS and narrow.issuperset(node.args):
                narrow.add(position)
        return narrow

    @cached_property
    def _read_from_accumulator(self) -> list[int | None]:
        """For each step, the operand that it finds there, if any."""
        held: int | None = None
        found: list[int | None] = []
        for step in self.steps:
            uses_accumulator = self._uses_accumulator(step)
            found.append(held if uses_accumulator and self._can_start_with(step, held) else None)
            if step.action in ("loop", "end"):
                held = None
            elif uses_accumulator and step.action == "compute":
                held = step.subject
            elif uses_accumulator:
                held = self.sources(step)[0]
        return found

    def _can_start_with(self, step: Step, node: int | None) -> bool:
        """Only a first operand can be the accumulator; but a square needs no second."""
        sources = self.sources(step)
        op = self.nodes[step.subject].op if step.action == "compute" else step.action
        if sources.count(node) != 1:
            return op == "mul" and node in sources
        return node == sources[0] or may_swap_operands(op)

    def _uses_accumulator(self, step: Step) -> bool:
        involved = self.sources(step)
        if not involved or step.action == "finish" or self._is_narrow(step):
            return False
        if step.action == "compute":
            involved += (step.subject,)
        return all(self.nodes[node].type is FLOAT for node in involved)

    def _is_narrow(self, step: Step) -> bool:
        if step.action == "store":
            return self.style.mode == Mode.ROW and self.stores_once(step)
        return step.action == "compute" and step.subject in self._narrow_nodes

    def _is_load(self, step: Step) -> bool:
        return step.action == "compute" and self.nodes[step.subject].op == "load"
