"""Walks rows in bands, so that an operand that lies across them is read in whole vectors."""

from collections.abc import Callable

from .body import Body, Point
from .graph import Along, Node, needed
from .memory import Lanes
from .prefetch import prefetch_in_square
from .writer import Integer, Value, Writer

# Squares are walked in strips of so many lanes, which keeps the pages in use few.
STRIP = 1024


def swap_corners(writer: Writer, a: Value, b: Value, side: int) -> tuple[Value, Value]:
    """Of pieces with so many lanes, the even ones of both vectors in turn, and the odd ones."""
    width = writer.width
    even = [n + width - side if n & side else n for n in range(width)]
    odd = [n + width if n & side else n + side for n in range(width)]
    return writer.shuffle(a, even, b), writer.shuffle(a, odd, b)


class Bands:
    """A band has as many rows as a vector has lanes. Each row of such an operand gets a slot."""

    def __init__(self, body: Body, block: Point) -> None:
        self.body, self.writer, self.memory, self.block = body, body.writer, body.memory, block
        self.steps, self.rows = body.memory.steps(0), body.memory.of_block("rows")
        self.slots: dict[Node, list[Integer]] = {
            node: [body.memory.new_slot() for _ in range(body.width)]
            for node in needed(body.graph.roots)
            if node.action == "load" and body.form.transposed >> node.subject & 1
        }

    def write_whole_rows(self, write_row: Callable[[Point], None]) -> None:
        body = self.body

        def band(first: Integer, _: list[Value]) -> None:
            body.sweep(0, body.lane_count, lambda lanes: self._transpose(first, lanes, lanes.first))
            self._each_row(first, 0, write_row)

        self.writer.loop(0, self.rows, body.width, band)

    def write_squares(self) -> None:
        body, writer = self.body, self.writer

        def square(first: Integer, lanes: Lanes) -> None:
            def vector(point: Point) -> None:
                body.hoist(point, body.graph.roots, Along.ROWS)
                prefetch_in_square(body, point, lanes)
                body.run(point.inner(lanes=lanes), body.graph.last)

            self._transpose(first, lanes, 0)
            self._each_row(first, lanes.first, vector)

        def strip(start: Integer, _: list[Value]) -> None:
            stop = writer.least(writer.integer("add", start, STRIP), body.lane_count)

            def band(first: Integer, _: list[Value]) -> None:
                body.sweep(start, stop, lambda lanes: square(first, lanes))

            writer.loop(0, self.rows, body.width, band)

        writer.loop(0, body.lane_count, STRIP, strip)

    def _top(self, first: Integer) -> Integer:
        """The first row to read. The last band starts early, so that it ends with the tensor."""
        last = self.writer.integer("sub", self.memory.of_block("rows_left"), self.body.width)
        return self.writer.least(first, last)

    def _transpose(self, first: Integer, lanes: Lanes, lane_in_slot: Integer) -> None:
        writer, memory, width = self.writer, self.memory, self.body.width
        top = self._top(first)
        for node, slots in self.slots.items():
            operand, vectors = node.subject, []
            element, stride = memory.element(operand), memory.of_operand(operand, "lane_stride")
            for start in memory.lane_starts(operand, self.block.starts[operand], lanes, stride):
                place = writer.pointer(element, start, top)
                vectors.append(writer.load(writer.vector(element), place))
                if self.body.form.prefetches:  # for the next band
                    below = writer.integer("add", top, width)
                    memory.prefetch(writer.pointer(element, start, below), level=2)
            for slot, vector in zip(slots, self._transposed(vectors), strict=True):
                writer.store(vector, writer.pointer(element, slot, lane_in_slot))

    def _transposed(self, vectors: list[Value]) -> list[Value]:
        """Each round swaps the corners of smaller squares."""
        width, vectors = len(vectors), list(vectors)
        for side in (width >> shift for shift in range(1, width.bit_length())):
            for row in (row for row in range(width) if not row & side):
                a, b = vectors[row], vectors[row + side]
                vectors[row], vectors[row + side] = swap_corners(self.writer, a, b, side)
        return vectors

    def _each_row(
        self, first: Integer, first_lane: Integer, visit: Callable[[Point], None]
    ) -> None:
        """The operands' starts lead to their slots, which begin with ``first_lane``."""
        writer, memory, integer = self.writer, self.memory, self.writer.integer
        top, slot_bytes = self._top(first), memory.of_block("slot_bytes")

        def row(number: Integer, _: list[Value]) -> None:
            starts = memory.moved(self.block.starts, self.steps, number)
            for node, slots in self.slots.items():
                offset = integer("mul", integer("sub", number, top), slot_bytes)
                slot = integer("add", slots[0], offset)
                skipped = integer("mul", first_lane, memory.item_size(node.subject))
                starts[node.subject] = integer("sub", slot, skipped)
            visit(self.block.inner(starts))

        writer.loop(first, writer.least(integer("add", first, self.body.width), self.rows), 1, row)
