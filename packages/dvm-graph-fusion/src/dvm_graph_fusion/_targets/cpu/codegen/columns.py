"""The loops of column mode. Sums take the interpreter's order."""

import functools
from collections.abc import Sequence

from .body import Body, Fold, Point
from .graph import Along
from .memory import Lanes, Starts
from .prefetch import prefetch
from .writer import Integer, Value

# So many rows are joined in pairs before they join their run.
_GROUP = 4


class Columns:
    """Rows are walked along their lanes, so the totals, and the parts of a run, are in slots."""

    def __init__(self, body: Body) -> None:
        self.body, self.writer, self.memory = body, body.writer, body.memory
        (self.work,) = body.graph.passes
        self.block = body.first_point()
        self.folds = [Fold(body, node) for node in self.work.folds]
        self.totals = {fold: [self.memory.new_slot() for _ in fold.start] for fold in self.folds}
        self.parts = {fold: self.memory.new_slot() for fold in self.folds if fold.is_in_runs}
        kernel = body.form.kernel
        self.height = self.memory.of_kernel("sizes", kernel.row_rank) if kernel.rank else 1
        self.steps = self.memory.steps(kernel.row_rank)

    def write(self) -> None:
        body, memory = self.body, self.memory
        body.sweep(0, body.lane_count, self._start)
        self.writer.loop(
            memory.of_block("first_round"), memory.of_block("end_round"), 1, self._round
        )
        body.sweep(0, body.lane_count, self._finish)

    def _start(self, lanes: Lanes) -> None:
        for fold in self.folds:
            self._write_totals(fold, lanes, fold.start)

    def _finish(self, lanes: Lanes) -> None:
        point = self.block.inner(lanes=lanes)
        for fold in self.folds:
            point.known[fold.node] = fold.result(self._read_totals(fold, lanes)[0])
        self.body.run(point, self.body.graph.last)

    def _round(self, number: Integer, _: list[Value]) -> None:
        body, writer, integer = self.body, self.writer, self.writer.integer
        tile_rows, starts = self.memory.of_kernel("tile_rows"), self.block.starts
        if body.form.kernel.rank > body.form.kernel.row_rank + 1:
            bands = integer("add", integer("udiv", integer("sub", self.height, 1), tile_rows), 1)
            outer, number = integer("udiv", number, bands), integer("urem", number, bands)
            starts = body.along_reduced_axes(starts, body.form.kernel.row_rank + 1, outer)
        first = integer("mul", number, tile_rows)
        end = writer.least(integer("add", first, tile_rows), self.height)

        def run(start: Integer, _: list[Value]) -> None:
            stop = writer.least(integer("add", start, body.form.run), end)
            rest = body.end_of_whole(start, stop, _GROUP)
            rows = functools.partial(self._rows, starts, start, stop)
            writer.loop(start, rest, _GROUP, lambda row, _: rows(row, _GROUP))
            writer.loop(rest, stop, 1, lambda row, _: rows(row, 1))

        writer.loop(first, end, body.form.run, run)

    def _rows(
        self, starts: Starts, start: Integer, stop: Integer, row: Integer, count: int
    ) -> None:
        """Some rows of the run from ``start`` to ``stop``."""
        body, writer = self.body, self.writer
        points: list[Point] = []
        for number in range(count):
            moved = self.memory.moved(starts, self.steps, writer.integer("add", row, number))
            points.append(self.block.inner(moved))
            body.hoist(points[-1], self.work.roots, Along.REDUCED)
        is_first = writer.test("eq", row, start)
        end = writer.integer("add", row, count)
        is_last, goes_on = writer.test("eq", end, stop), writer.test("ne", end, stop)

        group_steps = [writer.integer("mul", step, _GROUP) for step in self.steps]

        def visit(lanes: Lanes) -> None:
            for point in points:
                prefetch(body, self.work, point, lanes, group_steps)
            rows = [body.run(point.inner(lanes=lanes), self.work) for point in points]
            parts = {}
            for fold, terms in zip(self.folds, zip(*rows, strict=True), strict=True):
                if not fold.is_in_runs:
                    (total,) = self._read_totals(fold, lanes)
                    self._write_totals(fold, lanes, [functools.reduce(fold.combine, terms, total)])
                    continue
                while len(terms) > 1:
                    terms = tuple(map(fold.combine, terms[::2], terms[1::2]))
                part = body.read_slot(self.parts[fold], fold.type, lanes)
                parts[fold] = fold.combine(writer.select(is_first, fold.identity, part), terms[0])

            def add_parts() -> None:
                for fold, part in parts.items():
                    self._write_totals(fold, lanes, fold.add(self._read_totals(fold, lanes), part))

            def keep_parts() -> None:
                for fold, part in parts.items():
                    body.write_slot(self.parts[fold], fold.type, lanes, part)

            writer.when(is_last, add_parts)
            writer.when(goes_on, keep_parts)

        body.sweep(0, body.lane_count, visit)

    def _read_totals(self, fold: Fold, lanes: Lanes) -> list[Value]:
        return [self.body.read_slot(slot, fold.type, lanes) for slot in self.totals[fold]]

    def _write_totals(self, fold: Fold, lanes: Lanes, values: Sequence[Value]) -> None:
        for slot, value in zip(self.totals[fold], values, strict=True):
            self.body.write_slot(slot, fold.type, lanes, value)
