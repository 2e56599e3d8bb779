"""What is the same for both machines: lifetimes, allocation and the form of instructions."""

import abc
from collections import defaultdict
from typing import NamedTuple

from ..._ir.dtypes import FLOAT
from ..._ir.ops import REDUCTIONS
from ..bytecode import ACCUMULATOR, NO_FLAGS, Flag, Instruction, Mode, Place, Register, Variant
from ..kernel import ACROSS, CONSTANTS, Kernel
from ..node_order import Step
from .code import Code


class Style(NamedTuple):
    """How a target wants a kernel assembled."""

    assembler: type["Assembler"]
    mode: Mode
    looped: bool
    elements: int = 1
    """How many elements one thread of the accumulator machine holds."""

    def assemble(self, kernel: Kernel) -> Code:
        return self.assembler(kernel, self).run()


class RegisterFile:
    """Hands out the lowest free run of units."""

    def __init__(self) -> None:
        self.size = 0
        """The most units that were ever needed."""
        self._runs: dict[int, range] = {}
        self._busy: set[int] = set()

    def take(self, units: int = 1) -> int:
        first = 0
        while not self._busy.isdisjoint(range(first, first + units)):
            first += 1
        self._runs[first] = range(first, first + units)
        self._busy.update(self._runs[first])
        self.size = max(self.size, first + units)
        return first

    def release(self, first: int) -> None:
        self._busy.difference_update(self._runs.pop(first))


class Assembler(abc.ABC):
    """Nodes are named by their positions in the kernel, and steps by theirs in the listing."""

    def __init__(self, kernel: Kernel, style: Style) -> None:
        self.style = style
        self.kernel = self.prepared(kernel)
        self.nodes = self.kernel.nodes
        self.constants = [n for n, node in enumerate(self.nodes) if node.op in CONSTANTS]
        self.loads = [n for n, node in enumerate(self.nodes) if node.op == "load"]
        self.steps = self.listed()
        self.wide_file, self.narrow_file = RegisterFile(), RegisterFile()

    @abc.abstractmethod
    def prepared(self, kernel: Kernel) -> Kernel:
        """The kernel in the ops that suit this machine."""

    @abc.abstractmethod
    def listed(self) -> list[Step]: ...

    @abc.abstractmethod
    def take_register(self, node: int) -> Register: ...

    def reads_accumulator(self, at: int, node: int) -> bool:
        return False

    def adapted(self, at: int, instruction: Instruction) -> Instruction:
        return instruction

    def sources(self, step: Step) -> tuple[int, ...]:
        if step.action == "store":
            return (self.kernel.stores[step.subject].node,)
        if step.action == "finish":
            return (step.subject,)
        if step.action in ("compute", "fold"):
            return self.nodes[step.subject].args
        return ()

    def stores_once(self, step: Step) -> bool:
        return not self.kernel.is_wide(self.kernel.stores[step.subject].access)

    def run(self) -> Code:
        last_readers = self._last_readers()
        registers = {node: Register(Place.CONSTANT, n) for n, node in enumerate(self.constants)}
        expiring: dict[int, list[Register]] = defaultdict(list)
        instructions = []
        for at, step in enumerate(self.steps):
            sources = tuple(
                ACCUMULATOR if self.reads_accumulator(at, node) else registers[node]
                for node in self.sources(step)
            )
            for writer in self._writers_placed_at(at):
                node = self.steps[writer].subject
                if writer in last_readers:
                    registers[node] = self.take_register(node)
                    expiring[last_readers[writer]].append(registers[node])
                else:
                    registers[node] = ACCUMULATOR
            instructions.append(self.adapted(at, self._instruction(step, sources, registers)))
            # Freed only now, so that a result never overlaps what it is computed from.
            for register in expiring.pop(at, ()):
                file = self.narrow_file if register.kind is Place.NARROW else self.wide_file
                file.release(register.number)
        constants = tuple(self.nodes[node] for node in self.constants)
        return Code(tuple(instructions), constants, self.wide_file.size, self.narrow_file.size)

    def _end_of_loop(self, start: int) -> int:
        return self.steps.index(Step("end"), start)

    def _writers_placed_at(self, at: int) -> list[int]:
        """The steps whose results get their registers here. A total must outlive a loop's body."""
        action = self.steps[at].action
        if action == "loop":
            body = range(at, self._end_of_loop(at))
            return [inner for inner in body if self.steps[inner].action == "fold"]
        if action == "compute" or (action == "fold" and not self.style.looped):
            return [at]
        return []

    def _last_readers(self) -> dict[int, int]:
        """For each step whose result is read from a register, the last step that needs it."""
        written_at: dict[int, int] = {}
        last_readers: dict[int, int] = {}
        loop_start = None
        for at, step in enumerate(self.steps):
            for node in self.sources(step):
                if node in self.constants or self.reads_accumulator(at, node):
                    continue
                if loop_start is not None and written_at[node] < loop_start:
                    # The next round reads it again.
                    last_readers[written_at[node]] = self._end_of_loop(loop_start)
                else:
                    last_readers[written_at[node]] = at
            if step.action in ("compute", "fold"):
                written_at[step.subject] = at
            elif step.action == "loop":
                loop_start = at
            elif step.action == "end":
                loop_start = None
        return last_readers

    def _instruction(
        self, step: Step, sources: tuple[Register, ...], registers: dict[int, Register]
    ) -> Instruction:
        if step.action in ("loop", "end"):
            return Instruction(step.action)
        if step.action == "store":
            flags = Flag.ONCE if self.stores_once(step) else NO_FLAGS
            return Instruction("store", None, sources, step.subject, flags)
        node, result = self.nodes[step.subject], registers[step.subject]
        if node.op == "load":
            operand = len(self.kernel.stores) + self.loads.index(step.subject)
            return Instruction("load", result, (), operand)
        if node.op == ACROSS:
            return Instruction(
                f"fold_{Variant('sum', FLOAT).name}", result, sources, None, Flag.ACROSS
            )
        variant = Variant(node.op, self.nodes[node.args[-1]].type)
        if node.op in REDUCTIONS:
            return Instruction(f"{step.action}_{variant.name}", result, sources)
        flags = NO_FLAGS if variant.is_all(FLOAT) else Flag.WORDS
        return Instruction(variant.name, result, sources, flags=flags)
