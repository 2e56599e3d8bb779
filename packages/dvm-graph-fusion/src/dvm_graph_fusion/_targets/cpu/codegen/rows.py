"""The loops of the elementwise mode and of row mode. Sums take the interpreter's order."""

import itertools
from collections.abc import Callable, Sequence

from ...._compiler.bytecode import Mode
from .body import Body, Fold, Point
from .c_values import Typed
from .graph import Along, Node, Pass
from .memory import Lanes
from .prefetch import prefetch
from .transposed import Bands
from .writer import Integer, Value

Totals = list[Value]
"""Those of a pass's folds, one after the other."""


def write_rows(body: Body) -> None:
    graph, memory = body.graph, body.memory
    block, steps = body.first_point(), memory.steps(0)
    slots = {node: memory.new_slot() for work in graph.passes for node in work.keeps}

    is_elementwise = body.form.kernel.mode == Mode.ELEMENTWISE

    def write_row(point: Point) -> None:
        body.hoist(point, graph.roots, Along.ROWS)
        if is_elementwise:
            RowPass(body, graph.last, slots).write(point)
            return
        for work in graph.passes:
            body.hoist(point, work.roots, Along.ROWS)
            RowPass(body, work, slots).write(point)
        body.run(point, graph.last)

    def row(number: Integer, _: list[Value]) -> None:
        write_row(block.inner(memory.moved(block.starts, steps, number)))

    if not body.form.transposed:
        body.writer.loop(0, memory.of_block("rows"), 1, row)
    elif is_elementwise:
        Bands(body, block).write_squares()
    else:
        Bands(body, block).write_whole_rows(write_row)


class RowPass:
    """One row's pass. ``group`` rows go through it before any goes on."""

    def __init__(self, body: Body, work: Pass, slots: dict[Node, Integer], group: int = 1) -> None:
        self.body, self.writer, self.work, self.slots = body, body.writer, work, slots
        self.folds = [Fold(body, node) for node in work.folds]
        self.steps = [self.writer.integer("mul", step, group) for step in body.memory.steps(0)]
        self.kept: dict[Node, tuple[Integer, Typed]] = {}

    def write(self, row: Point) -> None:
        for fold, total in self.totals(row):
            row.known[fold.node] = fold.result(self._across_lanes(fold, total))
        self.body.kept |= self.kept

    def totals(self, row: Point) -> list[tuple[Fold, Value]]:
        """Walks the row. The lanes of each total are yet to be joined."""
        totals = [value for fold in self.folds for value in fold.start]
        if not self.body.graph.is_looped:
            totals = self._round(row, 0, self.body.lane_count, totals)
        elif self.body.form.kernel.rank:
            totals = self._reduced_rows(row, totals)
        else:
            totals = self._segments(row, *self._rounds(), totals)
        return [(fold, own[0]) for fold, own in zip(self.folds, self._each(totals), strict=True)]

    def _rounds(self) -> tuple[Integer, Integer]:
        return self.body.memory.of_block("first_round"), self.body.memory.of_block("end_round")

    def _each(self, totals: Totals) -> list[list[Value]]:
        rest = iter(totals)
        return [list(itertools.islice(rest, len(fold.start))) for fold in self.folds]

    def _reduced_rows(self, row: Point, totals: Totals) -> Totals:
        body, writer, integer = self.body, self.writer, self.writer.integer
        (first, end), is_short = self._rounds(), body.form.kernel.lanes
        segments = 1 if is_short else body.memory.of_kernel("segments")

        def reduced_row(number: Integer, totals: Totals) -> Totals:
            point = row.inner(
                body.along_reduced_axes(row.starts, body.form.kernel.row_rank, number)
            )
            body.hoist(point, self.work.roots, Along.ROWS | Along.REDUCED)
            if is_short:
                return self._round(point, 0, body.lane_count, totals)
            before = integer("mul", number, segments)
            start = writer.most(integer("sub", first, before), 0)
            stop = writer.least(integer("sub", end, before), segments)
            return self._segments(point, start, stop, totals)

        stop = integer("add", integer("udiv", integer("sub", end, 1), segments), 1)
        return writer.loop(integer("udiv", first, segments), stop, 1, reduced_row, totals)

    def _segments(self, row: Point, first: Integer, end: Integer, totals: Totals) -> Totals:
        writer, length = self.writer, self.body.memory.of_kernel("tile_lanes")
        start = writer.integer("mul", first, length)
        stop = writer.least(writer.integer("mul", end, length), self.body.lane_count)
        if not self.folds:
            return self._round(row, start, stop, totals)
        return self._pieces(start, stop, length, lambda *piece: self._round(row, *piece), totals)

    def _pieces(
        self,
        start: Integer,
        stop: Integer,
        length: Integer,
        visit: Callable[[Integer, Integer, list[Value]], list[Value]],
        carried: list[Value],
    ) -> list[Value]:
        def piece(first: Integer, carried: list[Value]) -> list[Value]:
            end = self.writer.least(self.writer.integer("add", first, length), stop)
            return visit(first, end, carried)

        return self.writer.loop(start, stop, length, piece, carried)

    def _round(self, row: Point, start: Integer, stop: Integer, totals: Totals) -> Totals:
        """A fold that is not in runs has one part for the whole round, in place of its total."""
        if not self.folds:
            self.body.sweep(start, stop, lambda lanes: self._terms(row, lanes))
            return []
        form, before = self.body.form, self._each(totals)
        pairs = zip(self.folds, before, strict=True)
        running = [
            value for fold, old in pairs for value in (old if fold.is_in_runs else fold.start)
        ]
        length = form.run * form.chains * form.width
        if form.has_short_rounds:
            running = self._run(row, start, stop, running)
        else:
            running = self._pieces(start, stop, length, lambda *run: self._run(row, *run), running)
        return [
            value
            for fold, old, new in zip(self.folds, before, self._each(running), strict=True)
            for value in (new if fold.is_in_runs else fold.add(old, new[0]))
        ]

    def _run(self, row: Point, start: Integer, stop: Integer, totals: Totals) -> Totals:
        body, writer, width, chains = self.body, self.writer, self.body.width, self.body.form.chains
        before, firsts = self._each(totals), []
        parts: list[Value] = []
        for fold, old in zip(self.folds, before, strict=True):
            firsts.append(len(parts))
            parts += [fold.identity] * chains if fold.is_in_runs else old

        def join(lanes: Lanes, parts: Sequence[Value], chain: int) -> list[Value]:
            parts = list(parts)
            for fold, first, term in zip(self.folds, firsts, self._terms(row, lanes), strict=True):
                at = first + chain * fold.is_in_runs
                if lanes.mask and fold.is_in_runs:
                    term = writer.select(lanes.mask, term, fold.identity)
                joined = fold.join(parts[at], term)
                if lanes.mask and not fold.is_in_runs:
                    joined = writer.select(lanes.mask, joined, parts[at])
                parts[at] = joined
            return parts

        def every_chain(lane: Integer, parts: list[Value]) -> list[Value]:
            for chain in range(chains):
                parts = join(Lanes(writer.integer("add", lane, chain * width), width), parts, chain)
            return parts

        is_even = not body.form.has_odd_vectors
        odd_start = stop if is_even else body.end_of_whole(start, stop, chains * width)
        parts = writer.loop(start, odd_start, chains * width, every_chain, parts)
        if not is_even:
            tail_start = body.end_of_whole(start, stop, width)
            parts = writer.loop(
                odd_start, tail_start, width, lambda at, old: join(Lanes(at, width), old, 0), parts
            )
            parts = body.tail(tail_start, stop, lambda lanes: join(lanes, parts, 1), parts)

        totals = []
        for fold, first, old in zip(self.folds, firsts, before, strict=True):
            if fold.is_in_runs:
                a, b, c, d = parts[first : first + chains]
                totals += fold.add(old, fold.join(fold.join(a, b), fold.join(c, d)))
            else:
                totals.append(parts[first])
        return totals

    def _terms(self, row: Point, lanes: Lanes) -> list[Value]:
        point = row.inner(lanes=lanes)
        prefetch(self.body, self.work, row, lanes, self.steps)
        terms = self.body.run(point, self.work)
        for node in self.work.keeps:
            value = point.known[node]
            self.body.write_slot(self.slots[node], value.type, lanes, value.value)
            self.kept[node] = self.slots[node], value
        return terms

    def _across_lanes(self, fold: Fold, total: Value) -> Value:
        writer, width = self.writer, self.body.width
        if fold.is_in_runs or not fold.type.is_floating:  # Integers give the same in any order.
            for shift in range(1, width.bit_length()):
                far = writer.shuffle(total, [lane ^ width >> shift for lane in range(width)])
                total = fold.combine(total, far)
        else:
            lanes = total
            for lane in range(1, width):
                total = fold.combine(total, writer.shuffle(lanes, [lane] * width))
        return writer.shuffle(total, [0] * width)
