"""What the loops of every mode are made of: values at a point, and walks along the lanes."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ...._compiler.bytecode import Mode, Variant
from ...._ir.dtypes import FLOAT
from ...._ir.ops import REDUCTIONS
from .arithmetic import Arithmetic
from .c_values import TYPES, CType, Typed
from .form import Form
from .graph import Along, Graph, Node, Pass, needed
from .memory import ONE_LANE, Lanes, Memory, Starts
from .writer import Integer, Value, Writer

LEAST_WIDTH = 4


class Point(NamedTuple):
    """A place in the loop nest, and the values that have been computed on the way there."""

    starts: Starts
    known: dict[Node, Typed]
    lanes: Lanes = ONE_LANE

    def inner(self, starts: Starts | None = None, lanes: Lanes = ONE_LANE) -> "Point":
        return Point(starts or self.starts, dict(self.known), lanes)


class Body:
    def __init__(self, form: Form) -> None:
        self.form, self.graph = form, Graph(form.kernel)
        self.width, self.has_tail = form.width, form.has_tail
        if _gains_from_pairs(form, self.graph):
            self.width, self.has_tail = 2 * form.width, form.has_odd_vectors
        while self.width > LEAST_WIDTH and 0 < 2 * form.kernel.lanes <= self.width:
            self.width //= 2  # Narrow vectors divide sooner, and take fewer steps to fold.
        self.writer = Writer(self.width)
        self.arithmetic = Arithmetic(self.writer, form)
        self.memory = Memory(self.writer, self.arithmetic, form)
        self._given_lanes = self.memory.of_block("lanes")
        self.lane_count = form.kernel.lanes or self._given_lanes
        self.kept: dict[Node, tuple[Integer, Typed]] = {}
        """The values that earlier passes have left: the slot of each, and one of its vectors."""

    def first_point(self) -> Point:
        starts = [self.memory.of_block("starts", n) for n in range(len(self.memory.operands))]
        point = Point(starts, {})
        self.hoist(point, self.graph.roots, Along.NOTHING)
        return point

    def hoist(self, point: Point, roots: Iterable[Node], along: Along) -> None:
        """Computes what the roots need that varies only so, and waits for no fold."""
        for node in needed(roots, point.known.keys() | self.kept.keys()):
            is_ready = node.action != "fold" and all(arg in point.known for arg in node.args)
            if is_ready and node.along in along:
                self.value(point, node)

    def value(self, point: Point, node: Node) -> Typed:
        if node not in point.known:
            point.known[node] = self._compute(point, node)
        return point.known[node]

    def run(self, point: Point, work: Pass) -> list[Value]:
        """Does the stores, after every load. Gives the terms of the folds."""
        values = [self.value(point, root) for root in work.roots]
        for node, operand in work.stores:
            self.memory.store(operand, point.known[node], point.starts, point.lanes)
        return [value.value for value in values[: len(work.folds)]]

    def sweep(self, start: Integer, stop: Integer, visit: Callable[[Lanes], object]) -> None:
        def visit_whole(lane: Integer, _: list[Value]) -> None:
            visit(Lanes(lane, self.width))

        def visit_tail(lanes: Lanes) -> None:
            visit(lanes)

        whole_end = self.end_of_whole(start, stop, self.width) if self.has_tail else stop
        self.writer.loop(start, whole_end, self.width, visit_whole)
        self.tail(whole_end, stop, visit_tail)

    def tail(
        self,
        start: Integer,
        stop: Integer,
        visit: Callable[[Lanes], Sequence[Value] | None],
        otherwise: Sequence[Value] = (),
    ) -> list[Value]:
        writer = self.writer

        def masked() -> Sequence[Value] | None:
            # LLVM 22 reads and writes beyond the row if it knows which lanes a tail has.
            end = self._given_lanes if isinstance(stop, int) else stop
            count = writer.integer("sub", end, start)
            mask = writer.compare("icmp slt", writer.lane_numbers(), writer.lanes_of(count))
            return visit(Lanes(start, count, mask))

        if not self.has_tail or start == stop:
            return list(otherwise)
        if isinstance(start, int) and isinstance(stop, int):
            return list(masked() or ())
        return writer.when(writer.test("slt", start, stop), masked, otherwise)

    def end_of_whole(self, start: Integer, stop: Integer, piece: int) -> Integer:
        """Where the last whole piece ends. Its length is a power of two."""
        integer = self.writer.integer
        return integer("add", start, integer("and", integer("sub", stop, start), -piece))

    def along_reduced_axes(self, starts: Starts, first_axis: int, number: Integer) -> Starts:
        last_axis = self.form.kernel.rank - 1
        for axis in range(first_axis, last_axis):
            size = self.memory.of_kernel("sizes", axis)
            position = self.writer.integer("urem", number, size)
            starts = self.memory.moved(starts, self.memory.steps(axis), position)
            number = self.writer.integer("udiv", number, size)
        if first_axis > last_axis:
            return starts
        return self.memory.moved(starts, self.memory.steps(last_axis), number)

    def read_slot(self, slot: Integer, type: CType, lanes: Lanes) -> Value:
        place = self.writer.pointer(type.element, slot, lanes.first)
        return self.writer.load(self.writer.vector(type.element), place)

    def write_slot(self, slot: Integer, type: CType, lanes: Lanes, value: Value) -> None:
        self.writer.store(value, self.writer.pointer(type.element, slot, lanes.first))

    def _compute(self, point: Point, node: Node) -> Typed:
        if node in self.kept:
            slot, like = self.kept[node]
            value = self.read_slot(slot, like.type, point.lanes)
            return Typed(like.type, value, like.has_stray_nans)
        if node.action == "constant":
            return self.memory.constant(node.subject)
        if node.action == "load":
            return self.memory.load(node.subject, point.starts, point.lanes)
        operands = [self.value(point, arg) for arg in node.args]
        count = point.lanes.size if Along.LANES in node.along else 1
        return self.arithmetic.apply(node.subject, operands, count)


def _gains_from_pairs(form: Form, graph: Graph) -> bool:
    """A function is one long chain of steps. With two vectors at a time, two chains overlap."""
    is_plain = form.kernel.mode == Mode.ELEMENTWISE and not form.transposed
    fits = not form.kernel.lanes % (2 * form.width)
    return is_plain and fits and any(node.is_function for node in needed(graph.roots))


class Fold:
    """A reduction's arithmetic, as in ``cpu_folds.h``."""

    def __init__(self, body: Body, node: Node) -> None:
        reduction, held = REDUCTIONS[node.subject.op], node.subject.operands
        self.node, self.type, self._body = node, TYPES[held.c_type], body
        self.identity = body.writer.constant(self.type.element, reduction.identities[held])
        self.is_in_runs = held is FLOAT
        """Integers and doubles are joined one by one."""
        is_long_sum = self.is_in_runs and reduction.name == "sum" and body.form.has_long_sums
        self.start = [self.identity] * (2 if is_long_sum else 1)
        """The total; and for a long sum, what its additions have lost."""
        self._combine = Variant(reduction.combine, held)

    def combine(self, a: Value, b: Value) -> Value:
        operands = Typed(self.type, a), Typed(self.type, b)
        return self._body.arithmetic.apply(self._combine, operands, self._body.width).value

    def join(self, a: Value, b: Value) -> Value:
        """Within a run. Leaving out the identity changes at most a sign that ``add`` drops."""
        if self.identity in (a, b):
            return a if b == self.identity else b
        return self.combine(a, b)

    def add(self, totals: Sequence[Value], part: Value) -> list[Value]:
        if len(totals) == 1:
            return [self.combine(totals[0], part)]
        writer, (before, lost), zero = self._body.writer, totals, self.identity
        term = writer.binary("fadd", part, lost)
        after = writer.binary("fadd", before, term)
        rest = writer.binary("fsub", term, writer.binary("fsub", after, before))
        is_finite = writer.compare("fcmp oeq", writer.binary("fsub", rest, rest), zero)
        return [after, writer.select(is_finite, rest, zero)]

    def result(self, total: Value) -> Typed:
        return Typed(self.type, total, has_stray_nans=self.type.is_floating)
