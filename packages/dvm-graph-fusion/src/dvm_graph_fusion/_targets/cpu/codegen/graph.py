"""Reads bytecode back into values, and groups its folds and stores into passes over the lanes."""

import enum
import functools
import operator
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...._compiler.bytecode import (
    ELEMENTWISE_VARIANTS,
    KIND_SHIFT,
    KINDS,
    OPCODE_NAMES,
    REDUCTION_VARIANTS,
    Flag,
    Mode,
    Place,
    Variant,
)
from ...._ir.dtypes import FLOAT
from ...._ir.ops import OPS

_OPS = {variant.name: variant for variant in ELEMENTWISE_VARIANTS}
_FOLDS = {f"fold_{variant.name}": variant for variant in REDUCTION_VARIANTS}
# Up to so many instructions, a later pass computes a value again in place of reading it back.
_CHEAP = 4


class Along(enum.Flag):
    """What a value varies along."""

    NOTHING = 0
    ROWS = enum.auto()
    REDUCED = enum.auto()
    """The reduced axes other than the lanes."""
    LANES = enum.auto()


@dataclass(eq=False)
class Node:
    action: str  # constant, load, compute or fold
    subject: Any
    """The number of the constant or the operand, or the variant."""
    along: Along
    args: tuple["Node", ...] = ()
    cost: int = 0

    @property
    def is_function(self) -> bool:
        """Such as exp: it takes many instructions, for each vector of lanes."""
        if self.action != "compute" or Along.LANES not in self.along:
            return False
        op = OPS[self.subject.op]
        return op.costly and op.arity == 1 and op.name != "sqrt"


class Store(NamedTuple):
    value: Node
    operand: int


@dataclass
class Pass:
    folds: list[Node] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    keeps: list[Node] = field(default_factory=list)
    """What it leaves in slots for later passes."""

    @property
    def roots(self) -> list[Node]:
        return [*(fold.args[0] for fold in self.folds), *(store.value for store in self.stores)]


class Graph:
    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        self.passes: list[Pass] = []
        self.last = Pass()
        """The stores that follow every pass."""
        self._registers: dict[int, Node] = {}
        self._decode()
        self.is_looped = bool(self.passes)
        if kernel.mode == Mode.ROW and not self.is_looped:
            self._split_into_passes()
            self._choose_what_to_keep()

    @property
    def roots(self) -> list[Node]:
        return [root for one in (*self.passes, self.last) for root in one.roots]

    def along(self, number: int) -> Along:
        """Of an operand."""
        operand = self.kernel.operands[number]
        along = self.along(operand.index) if operand.index else Along.NOTHING
        if operand.lane_stride:
            along |= Along.LANES
        if operand.strides[0]:
            along |= Along.ROWS
        return along | Along.REDUCED if any(operand.strides[1:]) else along

    def _decode(self) -> None:
        self._whole_row, loop = Pass(), None
        for instruction in self.kernel.code[: self.kernel.instruction_count]:
            name = OPCODE_NAMES[instruction.opcode]
            if name == "loop":
                self.passes.append(loop := Pass())
            elif name == "end":
                loop = None
            elif name == "store":
                is_wide = self.kernel.mode == Mode.ROW and not instruction.flags & Flag.ONCE
                owner = loop or (self._whole_row if is_wide else self.last)
                owner.stores.append(Store(self._source(instruction.a), instruction.b))
            elif not name.startswith("finish"):
                node = self._registers[instruction.result] = self._node(name, instruction)
                if node.action == "fold":
                    (loop or self._whole_row).folds.append(node)

    def _node(self, name: str, instruction: Any) -> Node:
        if name == "load":
            operand = self.kernel.operands[instruction.b]
            cost = 1 if operand.lane_stride in (0, 1) and not operand.index else _CHEAP + 1
            return Node("load", instruction.b, self.along(instruction.b), (), cost)
        registers = (instruction.a, instruction.b, instruction.c)
        args = tuple(self._source(register) for register in registers if register)
        if name in _OPS:
            return _computed(_OPS[name], args)
        term = _computed(Variant("mul", FLOAT), args) if len(args) > 1 else args[0]
        along = Along.ROWS if self.kernel.mode == Mode.ROW else Along.LANES
        return Node("fold", _FOLDS[name], along, (term,))

    def _source(self, register: int) -> Node:
        kind, number = divmod(register, 1 << KIND_SHIFT)
        if KINDS[kind] is Place.CONSTANT:
            return self._registers.setdefault(register, Node("constant", number, Along.NOTHING))
        return self._registers[register]

    def _split_into_passes(self) -> None:
        """Stores wait for the last one, since they may overwrite what the others read."""
        depths: dict[Node, int] = {}

        def depth(node: Node) -> int:
            if node not in depths:
                depths[node] = max(map(depth, node.args), default=0) + (node.action == "fold")
            return depths[node]

        folds, stores = self._whole_row.folds, self._whole_row.stores
        count = max([*map(depth, folds), *(depth(store.value) + 1 for store in stores)], default=1)
        self.passes = [Pass([f for f in folds if depth(f) == n + 1]) for n in range(count)]
        self.passes[-1].stores = stores

    def _choose_what_to_keep(self) -> None:
        computed_by: dict[Node, Pass] = {}
        for one in self.passes:
            costly = [n for n in computed_by if Along.LANES in n.along and n.cost > _CHEAP]
            for node in needed(one.roots, costly):
                first = computed_by.setdefault(node, one)
                if node in costly and node not in first.keeps:
                    first.keeps.append(node)


def _computed(variant: Variant, args: tuple[Node, ...]) -> Node:
    op = OPS[variant.op]
    along = functools.reduce(operator.or_, [arg.along for arg in args])
    cost = sum(arg.cost for arg in set(args) if Along.LANES in arg.along)
    return Node("compute", variant, along, args, cost + (_CHEAP if op.costly else 1))


def needed(roots: Iterable[Node], known: Collection[Node] = ()) -> list[Node]:
    """Operands first. It does not look behind a fold, or behind what is known."""
    found: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in found:
            if node.action != "fold" and node not in known:
                for arg in node.args:
                    visit(arg)
            found[node] = None

    for root in roots:
        visit(root)
    return list(found)
