"""Writes one function in LLVM's assembly language.

No optimizer runs over it, so values are in SSA form from the start, and equal ones are shared. Its
pointers are typed, as both LLVM 15 and later ones read those.
"""

import contextlib
import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

Integer = int | str
"""A constant, or the name of an ``i64``."""

_FOLDED = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "and": operator.and_}


class Value(NamedTuple):
    type: str
    text: str

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


class Writer:
    def __init__(self, width: int) -> None:
        self.width = width
        self._lines: list[str] = []
        self._entry: list[str] = []
        self._declarations: set[str] = set()
        self._shared: dict[str, Value] = {}
        """By their instructions, the values that every path to here has computed."""
        self._names = 0
        self._block = "entry"

    def text(self, signature: str) -> str:
        lines = [f"define {signature} nounwind {{", "entry:", *self._entry, *self._lines, "}"]
        return "\n".join([*lines, *sorted(self._declarations)])

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """An exception takes back what was written inside."""
        start, shared = len(self._lines), len(self._shared)
        try:
            yield
        except Exception:
            del self._lines[start:]
            self._forget_after(shared)
            raise

    def emit(self, type: str, instruction: str) -> Value:
        """For an instruction whose result depends on nothing but its operands."""
        if instruction not in self._shared:
            self._shared[instruction] = self._emit_anew(type, instruction)
        return self._shared[instruction]

    def _emit_anew(self, type: str, instruction: str) -> Value:
        name = self._name()
        self._lines.append(f"{name} = {instruction}")
        return Value(type, name)

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def vector(self, element: str) -> str:
        return f"<{self.width} x {element}>"

    def constants(self, element: str, numbers: Sequence[float]) -> Value:
        listed = ", ".join([f"{element} {_literal(element, number)}" for number in numbers])
        return Value(f"<{len(numbers)} x {element}>", f"<{listed}>")

    def constant(self, element: str, number: float) -> Value:
        listed = ", ".join([f"{element} {_literal(element, number)}"] * self.width)
        return Value(self.vector(element), f"<{listed}>")

    def binary(self, opcode: str, a: Value, b: Value) -> Value:
        return self.emit(a.type, f"{opcode} {a}, {b.text}")

    def compare(self, test: str, a: Value, b: Value) -> Value:
        return self.emit(self.vector("i1"), f"{test} {a}, {b.text}")

    def cast(self, opcode: str, value: Value, type: str) -> Value:
        return value if value.type == type else self.emit(type, f"{opcode} {value} to {type}")

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        return self.emit(a.type, f"select {condition}, {a}, {b}")

    def shuffle(self, a: Value, lanes: Sequence[int], b: Value | None = None) -> Value:
        type = f"<{len(lanes)} x {element_of(a.type)}>"
        return self.emit(type, f"shufflevector {a}, {b or a}, {self.constants('i32', lanes)}")

    def lane(self, vector: Value, number: int) -> Value:
        return self.emit(element_of(vector.type), f"extractelement {vector}, i32 {number}")

    def splat(self, scalar: Value) -> Value:
        type = self.vector(scalar.type)
        first = self.emit(type, f"insertelement {type} undef, {scalar}, i32 0")
        lanes = f"{self.vector('i32')} zeroinitializer"
        return self.emit(type, f"shufflevector {first}, {type} undef, {lanes}")

    def lanes_of(self, number: Integer) -> Value:
        """As 32-bit integers."""
        return self.splat(self.cast("trunc", Value("i64", str(number)), "i32"))

    def lane_numbers(self) -> Value:
        return self.constants("i32", range(self.width))

    def call(self, type: str, function: str, *arguments: Value) -> Value:
        instruction = f"call {type} {function}({', '.join(map(str, arguments))})"
        if type != "void":
            reads_memory = any("*" in argument.type for argument in arguments)
            return (self._emit_anew if reads_memory else self.emit)(type, instruction)
        self.do(instruction)
        return Value(type, "")

    def call_address(self, type: str, address: int, *arguments: Value) -> Value:
        signature = f"{type} ({', '.join(argument.type for argument in arguments)})"
        return self.call(type, f"inttoptr (i64 {address} to {signature}*)", *arguments)

    def intrinsic(self, type: str, name: str, *arguments: Value) -> Value:
        types = ", ".join(argument.type for argument in arguments)
        self._declarations.add(f"declare {type} @llvm.{name}({types})")
        return self.call(type, f"@llvm.{name}", *arguments)

    def on_stack(self, type: str) -> Value:
        name = self._name()
        self._entry.append(f"{name} = alloca {type}, align 64")
        return Value(f"{type}*", name)

    def pointer(self, element: str, address: Integer, offset: Integer = 0) -> Value:
        """To an element, which is so many elements on from the address."""
        start = self.emit(f"{element}*", f"inttoptr i64 {address} to {element}*")
        return self.emit(start.type, f"getelementptr {element}, {start}, i64 {offset}")

    def load(self, type: str, pointer: Value) -> Value:
        pointer = self.cast("bitcast", pointer, f"{type}*")
        return self._emit_anew(type, f"load {type}, {pointer}, align 1")

    def store(self, value: Value, pointer: Value) -> None:
        self.do(f"store {value}, {self.cast('bitcast', pointer, f'{value.type}*')}, align 1")

    def integer(self, opcode: str, a: Integer, b: Integer) -> Integer:
        if (opcode, b) in (("add", 0), ("sub", 0), ("mul", 1), ("udiv", 1)):
            return a
        if opcode == "mul" and 0 in (a, b):
            return 0
        if isinstance(a, int) and isinstance(b, int) and opcode in _FOLDED:
            return _FOLDED[opcode](a, b)
        return self.emit("i64", f"{opcode} i64 {a}, {b}").text

    def test(self, predicate: str, a: Integer, b: Integer) -> Value:
        return self.emit("i1", f"icmp {predicate} i64 {a}, {b}")

    def least(self, a: Integer, b: Integer) -> Integer:
        return self.emit("i64", f"select {self.test('slt', a, b)}, i64 {a}, i64 {b}").text

    def most(self, a: Integer, b: Integer) -> Integer:
        return self.emit("i64", f"select {self.test('sgt', a, b)}, i64 {a}, i64 {b}").text

    def loop(
        self,
        start: Integer,
        stop: Integer,
        step: Integer,
        body: Callable[[Integer, list[Value]], Sequence[Value] | None],
        carried: Sequence[Value] = (),
    ) -> list[Value]:
        """The body takes the index and the carried values, and gives their next values."""
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):
            if stop <= start:
                return list(carried)
            if stop <= start + step:
                return list(body(start, list(carried)) or ())
        before, inside, after = self._block, self._label(), self._label()
        self.do(f"br {self.test('slt', start, stop)}, label %{inside}, label %{after}")
        self._start(inside)
        shared = len(self._shared)
        first = [Value("i64", str(start)), *carried]
        current = [Value(value.type, self._name()) for value in first]
        phis = len(self._lines)
        self.do("")
        results = body(current[0].text, current[1:]) or ()
        index = self.integer("add", current[0].text, step)
        self.do(f"br {self.test('slt', index, stop)}, label %{inside}, label %{after}")
        self._lines[phis] = "\n".join(
            f"{now.text} = phi {now.type} [{old.text}, %{before}], [{new.text}, %{self._block}]"
            for now, old, new in zip(
                current, first, [Value("i64", str(index)), *results], strict=True
            )
        )
        self._forget_after(shared)
        return self._join(after, before, carried, results)

    def when(
        self,
        condition: Value,
        body: Callable[[], Sequence[Value] | None],
        otherwise: Sequence[Value] = (),
    ) -> list[Value]:
        before, inside, after = self._block, self._label(), self._label()
        self.do(f"br {condition}, label %{inside}, label %{after}")
        self._start(inside)
        shared = len(self._shared)
        results = body() or ()
        self.do(f"br label %{after}")
        self._forget_after(shared)
        return self._join(after, before, otherwise, results)

    def _join(
        self, label: str, before: str, skipped: Sequence[Value], results: Sequence[Value]
    ) -> list[Value]:
        last = self._block
        self._start(label)
        return [
            self.emit(old.type, f"phi {old.type} [{old.text}, %{before}], [{new.text}, %{last}]")
            for old, new in zip(skipped, results, strict=True)
        ]

    def _forget_after(self, count: int) -> None:
        while len(self._shared) > count:
            self._shared.popitem()

    def _name(self) -> str:
        return f"%{self._label()}"

    def _label(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def _start(self, label: str) -> None:
        self.do(f"{label}:")
        self._block = label


def element_of(vector: str) -> str:
    return vector[1:-1].partition(" x ")[2]


def mangled(vector: str) -> str:
    """A vector type, as it is in the name of an intrinsic."""
    lanes, _, element = vector[1:-1].partition(" x ")
    return f"v{lanes}" + {"float": "f32", "double": "f64"}.get(element, element)


def _literal(element: str, number: float) -> str:
    if element == "float":
        (number,) = struct.unpack("f", struct.pack("f", number))
    if element in ("float", "double"):
        return f"0x{struct.pack('>d', number).hex()}"
    return str(int(number))
