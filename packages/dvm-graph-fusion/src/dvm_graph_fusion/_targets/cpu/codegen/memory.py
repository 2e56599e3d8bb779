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

    def new_slot(self) -> Integer:
        """The address of room for a row of a tile."""
        offset = self.writer.integer("mul", self.of_block("slot_bytes"), self.slot_count)
        self.slot_count += 1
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
        start = writer.splat(writer.cast("trunc", Value("i64", str(starts[operand])), "i32"))
        positions = writer.binary("add", start, self._offsets(operand, lanes, "i32"))
        return Typed(FLOAT, writer.cast("sitofp", positions, writer.vector("float")))

    def store(self, operand: int, value: Typed, starts: Starts, lanes: Lanes) -> None:
        writer, stride = self.writer, self.operands[operand].lane_stride
        stored = self.arithmetic.narrow(self._kind(operand), value)
        element = element_of(stored.type)
        if lanes.size == 1:
            writer.store(writer.lane(stored, 0), writer.pointer(element, starts[operand]))
        elif stride in (0, ANY_STRIDE):
            places = self._places(element, starts[operand], self._offsets(operand, lanes, "i64"))
            self._masked("void", "scatter", stored, places, self._mask(lanes))
        else:
            place, order, mask = self._span(element, starts[operand], stride, lanes)
            stored = stored if stride == 1 else writer.shuffle(stored, order)
            if mask:
                place = writer.cast("bitcast", place, f"{stored.type}*")
                self._masked("void", "store", stored, place, mask)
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
        type = writer.vector(element)
        if index and self.operands[index].lane_stride:
            offsets = self._looked_up(operand, starts, lanes)
            offsets = writer.binary("add", offsets, self._offsets(operand, lanes, "i64"))
            return self._gather(self._places(element, start, offsets), lanes)
        if index:
            offset = self._looked_up_once(operand, starts)
            start = writer.integer(
                "add", start, writer.integer("mul", offset, self.item_size(operand))
            )
        if stride == 0:
            return writer.splat(writer.load(element, writer.pointer(element, start)))
        if stride == ANY_STRIDE:
            return self._gather(
                self._places(element, start, self._offsets(operand, lanes, "i64")), lanes
            )

        place, order, mask = self._span(element, start, stride, lanes)
        if stride == 2 and not lanes.mask:
            # The second vector starts an element early, so that it ends with the last lane.
            second = writer.emit(
                place.type, f"getelementptr {element}, {place}, i64 {writer.width - 1}"
            )
            picked = [2 * n + (2 * n >= writer.width) for n in range(writer.width)]
            return writer.shuffle(writer.load(type, place), picked, writer.load(type, second))
        span = f"<{len(order)} x {element}>"
        if mask:
            zeros, place = Value(span, "zeroinitializer"), writer.cast("bitcast", place, f"{span}*")
            found = self._masked(span, "load", zeros, place, mask)
        else:
            found = writer.load(span, place)
        if stride == 1:
            return found
        return writer.shuffle(found, [order.index(lane) for lane in range(writer.width)])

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
            return (
                place,
                list(numbers[::-1]),
                lanes.mask and writer.shuffle(lanes.mask, numbers[::-1]),
            )
        # In the mask, the lane after the last is one that is off.
        used = [n for lane in numbers for n in (lane, writer.width)]
        mask = writer.shuffle(self._mask(lanes), used, writer.constant("i1", 0))
        return writer.pointer(element, start, first), [n // 2 for n in range(len(used))], mask

    def _offsets(self, operand: int, lanes: Lanes, element: str) -> Value:
        """Of each lane from the row's start, in elements."""
        writer, stride = self.writer, self.operands[operand].lane_stride
        if stride == 0:
            return writer.constant(element, 0)
        if stride == ANY_STRIDE:
            stride = self.of_operand(operand, "lane_stride")
        first, step = (
            writer.splat(writer.cast("trunc", Value("i64", str(number)), element))
            for number in (writer.integer("mul", lanes.first, stride), stride)
        )
        within = writer.binary("mul", step, writer.constants(element, range(writer.width)))
        return writer.binary("add", first, within)

    def _looked_up(self, operand: int, starts: Starts, lanes: Lanes) -> Value:
        """What the index adds in each lane. That is nothing if it is out of range."""
        writer = self.writer
        places = self.load(self.operands[operand].index, starts, lanes).value
        size, stride = (
            writer.splat(Value("i64", str(self.of_operand(operand, name))))
            for name in ("index_size", "index_stride")
        )
        # A tail's other lanes hold 0, which is in range.
        is_outside = writer.compare("icmp uge", places, size)
        self._note_misses(writer.cast("bitcast", is_outside, f"i{writer.width}"))
        places = writer.select(is_outside, writer.constant("i64", 0), places)
        return writer.binary("mul", places, stride)

    def _looked_up_once(self, operand: int, starts: Starts) -> Integer:
        writer, index = self.writer, self.operands[operand].index
        element = self.element(index)
        place = writer.load(element, writer.pointer(element, starts[index]))
        place = writer.cast("sext", place, "i64")
        is_outside = writer.test("uge", place.text, self.of_operand(operand, "index_size"))
        self._note_misses(is_outside)
        place = writer.select(is_outside, Value("i64", "0"), place)
        return writer.integer("mul", place.text, self.of_operand(operand, "index_stride"))

    def _note_misses(self, misses: Value) -> None:
        writer = self.writer
        before = writer.load("i32", self.missed)
        writer.store(writer.binary("or", before, writer.cast("zext", misses, "i32")), self.missed)

    def _places(self, element: str, start: Integer, offsets: Value) -> Value:
        instruction = f"getelementptr {element}, {self.writer.pointer(element, start)}, {offsets}"
        return self.writer.emit(self.writer.vector(f"{element}*"), instruction)

    def _gather(self, places: Value, lanes: Lanes) -> Value:
        zeros = Value(places.type.replace("*", ""), "zeroinitializer")
        return self._masked(zeros.type, "gather", zeros, places, self._mask(lanes))

    def _mask(self, lanes: Lanes) -> Value:
        return lanes.mask or self.writer.constant("i1", 1)

    def _masked(self, result: str, action: str, vector: Value, place: Value, mask: Value) -> Value:
        """``vector`` is what is written, or what is read where the mask is off."""
        is_one_pointer = place.type.endswith("*")
        suffix = f"p0{mangled(vector.type)}" if is_one_pointer else mangled(place.type)
        access = place, Value("i32", "1"), mask
        arguments = (vector, *access) if result == "void" else (*access, vector)
        name = f"masked.{action}.{mangled(vector.type)}.{suffix}"
        return self.writer.intrinsic(result, name, *arguments)
