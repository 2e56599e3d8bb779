"""Takes short rows through each pass together.

Between two passes a row waits for its fold, and perhaps for a division and a root. In a short row
that takes longer than the passes do. Here those steps run once for many rows, one in each lane.
"""

import functools
from collections.abc import Sequence

from ...._ir.dtypes import DOUBLE
from .body import Body, Fold
from .c_values import Typed
from .graph import Along, Node, Pass, needed
from .memory import Lanes
from .rows import RowPass
from .transposed import swap_corners
from .writer import Integer, Value

# A slot has room for a number from each.
GROUP = 16


def are_grouped(body: Body) -> bool:
    """Doubles are folded lane by lane, in another order than ``_folded`` has."""
    folds = [node for work in body.graph.passes for node in work.folds]
    has_doubles = any(node.subject.operands is DOUBLE for node in folds)
    return bool(body.form.has_short_rows and folds) and not has_doubles


class ShortRows:
    def __init__(self, body: Body) -> None:
        self.body, self.writer, self.memory = body, body.writer, body.memory
        self.block, self.steps = body.first_point(), body.memory.steps(0)
        self.slot_bytes = body.memory.of_block("slot_bytes")
        self.stages = [*body.graph.passes, body.graph.last]
        self.slots = {
            node: self.memory.new_slot(GROUP)
            for work in self.stages
            for node in (*work.keeps, *work.folds)
        }
        """The first of those that hold each row's kept values, or its fold's totals."""
        values = [node for node in needed(body.graph.roots) if node.along == Along.ROWS]
        self.numbers = {node: self.memory.new_slot() for node in values}
        """For the values of which a row has one, a slot that holds those of the group."""
        self.kept: dict[Node, Typed] = {}
        self.saved: dict[Node, tuple[Integer, Typed]] = {}
        """Of those, what earlier stages have left: the slot, and one of its vectors."""

    def write(self) -> None:
        self.writer.loop(0, self.memory.of_block("rows"), GROUP, self._group)

    def _group(self, first: Integer, _: list[Value]) -> None:
        writer = self.writer
        count = writer.least(writer.integer("sub", self.memory.of_block("rows"), first), GROUP)
        for number, work in enumerate(self.stages):
            later = [root for stage in self.stages[number + 1 :] for root in stage.roots]
            if work.roots:
                writer.loop(0, count, 1, functools.partial(self._row, work, later, first))
            if work.folds:
                between = functools.partial(self._between_passes, work, later, count)
                writer.loop(0, count, self.body.width, between)

    def _row(
        self, work: Pass, later: Sequence[Node], first: Integer, row: Integer, _: list[Value]
    ) -> None:
        body, writer = self.body, self.writer
        starts = self.memory.moved(self.block.starts, self.steps, writer.integer("add", first, row))
        point = self.block.inner(starts)
        body.kept = {node: (self._slot(node, row), like) for node, like in self.kept.items()}
        for node, (slot, like) in self.saved.items():
            number = writer.load(like.type.element, writer.pointer(like.type.element, slot, row))
            point.known[node] = Typed(like.type, writer.splat(number), like.has_stray_nans)
        if work is self.stages[0]:
            body.hoist(point, body.graph.roots, Along.ROWS)
            for slot, value in self._to_save(point.known, later):
                place = writer.pointer(value.type.element, slot, row)
                writer.store(writer.lane(value.value, 0), place)
        if work is body.graph.last:
            body.run(point, work)
            return
        row_pass = RowPass(body, work, {node: self._slot(node, row) for node in work.keeps}, GROUP)
        for fold, total in row_pass.totals(point):
            body.write_slot(self._slot(fold.node, row), fold.type, Lanes(0, body.width), total)
        self.kept |= {node: like for node, (_, like) in row_pass.kept.items()}

    def _between_passes(
        self, work: Pass, later: Sequence[Node], count: Integer, first: Integer, _: list[Value]
    ) -> None:
        body, writer, known = self.body, self.writer, dict(self.block.known)
        rows = Lanes(first, writer.least(writer.integer("sub", count, first), body.width))
        for node, (slot, like) in self.saved.items():
            value = body.read_slot(slot, like.type, rows)
            known[node] = Typed(like.type, value, like.has_stray_nans)
        for node in work.folds:
            known[node] = self._folded(Fold(body, node), first)
        for node in needed(later, known):
            is_ready = node.action == "compute" and all(arg in known for arg in node.args)
            if is_ready and node not in known:
                operands = [known[arg] for arg in node.args]
                known[node] = body.arithmetic.apply(node.subject, operands, rows.size)
        for slot, typed in self._to_save(known, later):
            body.write_slot(slot, typed.type, rows, typed.value)

    def _folded(self, fold: Fold, first: Integer) -> Typed:
        """Each row's lanes are joined as one row's are: the farthest apart first."""
        body, integer = self.body, self.writer.integer
        slots = [self._slot(fold.node, integer("add", first, row)) for row in range(body.width)]
        totals = [body.read_slot(slot, fold.type, Lanes(0, body.width)) for slot in slots]
        while half := len(totals) // 2:
            pairs = zip(totals[:half], totals[half:], strict=True)
            totals = [fold.combine(*swap_corners(self.writer, a, b, half)) for a, b in pairs]
        return fold.result(totals[0])

    def _to_save(
        self, known: dict[Node, Typed], later: Sequence[Node]
    ) -> list[tuple[Integer, Typed]]:
        """The new values that later stages will ask for, with their slots."""
        fresh = {
            node: (self.numbers[node], known[node])
            for node in needed(later, known)
            if node in known and node in self.numbers and node not in self.saved
        }
        self.saved |= fresh
        return list(fresh.values())

    def _slot(self, node: Node, row: Integer) -> Integer:
        offset = self.writer.integer("mul", self.slot_bytes, row)
        return self.writer.integer("add", self.slots[node], offset)
