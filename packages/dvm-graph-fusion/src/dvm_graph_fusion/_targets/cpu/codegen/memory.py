"""Reads the kernel's and the block's fields, and moves vectors to and from the operands."""

import ctypes
from typing import Any, NamedTuple

from ...._compiler.bytecode import KINDS, KernelRecord, OperandRecord, Place
from ...._ir.dtypes import REGISTER_TYPES
from .arithmetic import Arithmetic
from .c_values import FLOAT, TYPES, Typed
from .form import ANY_STRIDE, Block, Form
from .writer import Integer, Value, Writer, element_of, mangled


class Lanes(NamedTuple):
    """A vector's place in its row."""

    first: Integer
    size: Integer
    mask: Value | None = None
    """In a tail, the lanes that exist."""


ONE_LANE = Lanes(0, 1)

Starts = list[Integer]
"""For each operand, the address of the current row's first lane; or a position's value there."""


class Memory:
    def __init__(self, writer: Writer, arithmetic: Arithmetic, form: Form) -> None:
        self.writer, self.arithmetic = writer, arithmetic
        self.operands = form.kernel.operands[: form.kernel.operand_count]
        self.constant_types = form.kernel.constant_types
        self.slot_count = 0
        self.missed = writer.on_stack("i32")
        """Not zero once an index was out of range."""
        writer.store(Value("i32", "0"), self.missed)

    def of_block(self, name: str, number: int = 0) -> Integer:
        return self._field("%block", getattr(Block, name).offset + 8 * number, 8)

    def of_kernel(self, name: str, number: int = 0) -> Integer:
        field = getattr(KernelRecord, name)
        return self._field("%kernel", field.offset + 8 * number, min(field.size, 8))

    def of_operand(self, operand: int, name: str, number: int = 0) -> Integer:
        field = getattr(OperandRecord, name)
        start = KernelRecord.operands.offset + operand * ctypes.sizeof(OperandRecord)
        return self._field("%kernel", start + field.offset + 8 * number, min(field.size, 8))

    def constant(self, number: int) -> Typed:
        type = TYPES[REGISTER_TYPES[self.constant_types[number]].c_type]
        place = self.writer.pointer("i8", "%kernel", KernelRecord.constants.offset + 8 * number)
        return Typed(type, self.writer.splat(self.writer.load(type.element, place)))

    def new_slot(self, rows: int = 1) -> Integer:
        """The address of room for a row of a tile. Further rows follow, ``slot_bytes`` apart."""
        offset = self.writer.integer("mul", self.of_block("slot_bytes"), self.slot_count)
        self.slot_count += rows
        return self.writer.integer("add", self.of_block("slots"), offset)

    def steps(self, axis: int) -> list[Integer]:
        """What a step along an outer axis adds to each start."""
        return [
            self.writer.integer("mul", self.of_operand(n, "strides", axis), self.item_size(n))
            if operand.strides[axis]
            else 0
            for n, operand in enumerate(self.operands)
        ]

    def moved(self, starts: Starts, steps: list[Integer], count: Integer) -> Starts:
        integer = self.writer.integer
        return [
            integer("add", start, integer("mul", step, count)) if step and count else start
            for start, step in zip(starts, steps, strict=True)
        ]

    def is_position(self, operand: int) -> bool:
        return self._kind(operand) is Place.POSITION

    def item_size(self, operand: int) -> int:
        kind = self._kind(operand)
        return 1 if kind is Place.POSITION else kind.size

    def load(self, operand: int, starts: Starts, lanes: Lanes) -> Typed:
        writer, kind = self.writer, self._kind(operand)
        if kind is not Place.POSITION:
            return self.arithmetic.widen(kind, self._read(operand, starts, lanes))
        stride = self._lane_stride(operand)
        first = writer.integer("add", starts[operand], writer.integer("mul", lanes.first, stride))
        steps = writer.binary("mul", writer.lanes_of(stride), writer.lane_numbers())
        positions = writer.binary("add", writer.lanes_of(first), steps)
        return Typed(FLOAT, writer.cast("sitofp", positions, writer.vector("float")))

    def lane_starts(
        self, operand: int, start: Integer, lanes: Lanes, stride: Integer | None = None
    ) -> list[Integer]:
        """The address of each lane. A tail repeats its last one."""
        writer, integer = self.writer, self.writer.integer
        step = integer("mul", stride or self._lane_stride(operand), self.item_size(operand))
        first = integer("add", start, integer("mul", lanes.first, step))
        last = integer("sub", lanes.size, 1)
        numbers = [writer.least(n, last) if lanes.mask else n for n in range(writer.width)]
        return [integer("add", first, integer("mul", step, number)) for number in numbers]

    def store(self, operand: int, value: Typed, starts: Starts, lanes: Lanes) -> None:
        writer, stride = self.writer, self.operands[operand].lane_stride
        stored = self.arithmetic.narrow(self._kind(operand), value)
        element = element_of(stored.type)
        if lanes == ONE_LANE or stride == 0:  # Lanes that share a place have the same value.
            writer.store(writer.lane(stored, 0), writer.pointer(element, starts[operand]))
        elif stride > 2:
            # Backwards, as a tail's spare lanes go where its last one then does.
            addresses = self.lane_starts(operand, starts[operand], lanes)
            for number in reversed(range(writer.width)):
                place = writer.pointer(element, addresses[number])
                writer.store(writer.lane(stored, number), place)
        else:
            place, order, mask = self._span(element, starts[operand], stride, lanes)
            stored = stored if stride == 1 else writer.shuffle(stored, order)
            if mask:
                self._masked("store", stored, place, mask)
            else:
                writer.store(stored, place)

    def prefetch(self, place: Value, level: int = 1) -> None:
        """Into that level of the cache."""
        settings = [Value("i32", str(number)) for number in (0, 4 - level, 1)]
        place = self.writer.cast("bitcast", place, "i8*")
        self.writer.intrinsic("void", "prefetch.p0i8", place, *settings)

    def _field(self, record: str, offset: int, size: int) -> Integer:
        value = self.writer.load(f"i{8 * size}", self.writer.pointer("i8", record, offset))
        return self.writer.cast("sext", value, "i64").text

    def _kind(self, operand: int) -> Any:
        return KINDS[self.operands[operand].kind]

    def element(self, operand: int) -> str:
        return TYPES[self._kind(operand).stored_as].element

    def _read(self, operand: int, starts: Starts, lanes: Lanes) -> Value:
        writer, element, start = self.writer, self.element(operand), starts[operand]
        stride, index = self.operands[operand].lane_stride, self.operands[operand].index
        if index and self.operands[index].lane_stride:
            offsets = self._looked_up(operand, starts, lanes)
            places = [
                writer.integer("add", address, writer.lane(offsets, number).text)
                for number, address in enumerate(self.lane_starts(operand, start, lanes))
            ]
            return self._gather(element, places)
        if index:
            start = writer.integer("add", start, self._looked_up_once(operand, starts))
        if stride == 0:
            return writer.splat(writer.load(element, writer.pointer(element, start)))
        if stride == ANY_STRIDE or (stride > 2 and lanes.mask):
            return self._gather(element, self.lane_starts(operand, start, lanes))
        if stride > 1 and not lanes.mask:
            return self._picked(element, start, stride, lanes)

        place, order, mask = self._span(element, start, stride, lanes)
        span = f"<{len(order)} x {element}>"
        if mask:
            found = self._masked("load", Value(span, "zeroinitializer"), place, mask)
        else:
            found = writer.load(span, place)
        if stride == 1:
            return found
        return writer.shuffle(found, [order.index(lane) for lane in range(writer.width)])

    def _picked(self, element: str, start: Integer, stride: int, lanes: Lanes) -> Value:
        """From whole vectors. The last one starts early, so that it ends with the last lane."""
        writer, width = self.writer, self.writer.width
        first, type = writer.integer("mul", lanes.first, stride), writer.vector(element)
        picked = Value(type, "undef")
        for number in range(stride):
            offset = min(number * width, (width - 1) * (stride - 1))
            place = writer.pointer(element, start, writer.integer("add", first, offset))
            spots = [lane * stride - offset for lane in range(width)]
            order = [width + spot if 0 <= spot < width else n for n, spot in enumerate(spots)]
            picked = writer.shuffle(picked, order, writer.load(type, place))
        return picked

    def _span(
        self, element: str, start: Integer, stride: int, lanes: Lanes
    ) -> tuple[Value, list[int], Value | None]:
        """The memory that a vector covers: its start, each element's lane, and which are used."""
        writer, numbers = self.writer, range(self.writer.width)
        first = writer.integer("mul", lanes.first, stride)
        if stride == 1:
            return writer.pointer(element, start, first), list(numbers), lanes.mask
        if stride == -1:
            place = writer.pointer(element, start, writer.integer("sub", first, writer.width - 1))
            backwards = list(numbers[::-1])
            return place, backwards, lanes.mask and writer.shuffle(lanes.mask, backwards)
        # In the mask, the lane after the last is one that is off.
        used = [n for lane in numbers for n in (lane, writer.width)]
        off, on = (writer.constant("i1", bit) for bit in (0, 1))
        mask = writer.shuffle(lanes.mask or on, used, off)
        return writer.pointer(element, start, first), [n // 2 for n in range(len(used))], mask

    def _lane_stride(self, operand: int) -> Integer:
        stride = self.operands[operand].lane_stride
        return self.of_operand(operand, "lane_stride") if stride == ANY_STRIDE else stride

    def _index_step(self, operand: int) -> Integer:
        stride = self.of_operand(operand, "index_stride")
        return self.writer.integer("mul", stride, self.item_size(operand))

    def _looked_up(self, operand: int, starts: Starts, lanes: Lanes) -> Value:
        """The bytes that the index adds in each lane. That is nothing if it is out of range."""
        writer = self.writer
        places = self.load(self.operands[operand].index, starts, lanes).value
        size = writer.splat(Value("i64", str(self.of_operand(operand, "index_size"))))
        # A tail's other lanes hold 0, or a copy of its last one.
        is_outside = writer.compare("icmp uge", places, size)
        self._note_misses(writer.cast("bitcast", is_outside, f"i{writer.width}"))
        places = writer.select(is_outside, writer.constant("i64", 0), places)
        step = writer.splat(Value("i64", str(self._index_step(operand))))
        return writer.binary("mul", places, step)

    def _looked_up_once(self, operand: int, starts: Starts) -> Integer:
        writer, index = self.writer, self.operands[operand].index
        element = self.element(index)
        place = writer.load(element, writer.pointer(element, starts[index]))
        place = writer.cast("sext", place, "i64")
        is_outside = writer.test("uge", place.text, self.of_operand(operand, "index_size"))
        self._note_misses(is_outside)
        place = writer.select(is_outside, Value("i64", "0"), place)
        return writer.integer("mul", place.text, self._index_step(operand))

    def _note_misses(self, misses: Value) -> None:
        writer = self.writer
        before = writer.load("i32", self.missed)
        writer.store(writer.binary("or", before, writer.cast("zext", misses, "i32")), self.missed)

    def _gather(self, element: str, addresses: list[Integer]) -> Value:
        """One by one. The processors' instructions for it are often several times slower."""
        writer = self.writer
        vector = Value(writer.vector(element), "undef")
        for number, address in enumerate(addresses):
            lane = writer.load(element, writer.pointer(element, address))
            vector = writer.emit(vector.type, f"insertelement {vector}, {lane}, i32 {number}")
        return vector

    def _masked(self, action: str, vector: Value, place: Value, mask: Value) -> Value:
        """``vector`` is what is stored, or what is loaded where the mask is off."""
        access = self.writer.cast("bitcast", place, f"{vector.type}*"), Value("i32", "1"), mask
        name = f"masked.{action}.{mangled(vector.type)}.p0{mangled(vector.type)}"
        if action == "store":
            return self.writer.intrinsic("void", name, vector, *access)
        return self.writer.intrinsic(vector.type, name, *access, vector)
