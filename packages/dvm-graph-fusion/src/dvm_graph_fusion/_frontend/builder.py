"""Builds a program's values, from FX nodes and from arithmetic on terms."""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from .._ir import sizes
from .._ir.ops import FLOATS, HALVES, OPS
from .._ir.program import ARGUMENTS, VIEWS, Output, Value
from .._ir.sizes import Shape, Size
from .description import DeclinedError, Description

_SIZE_FUNCTIONS = {
    "FloorDiv": "floordiv",
    "CleanDiv": "floordiv",
    "Mod": "mod",
    "PythonMod": "mod",
    "Max": "max",
    "Min": "min",
}


@dataclass(frozen=True, eq=False)
class Term:
    """A value under construction. Numbers in arithmetic take the term's dtype."""

    builder: "Builder"
    position: int
    value: Value

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def dtype(self) -> str:
        return self.value.dtype

    def apply(self, op: str, *others: "Term | float") -> "Term":
        return self.builder.apply(op, self, *others)

    def __add__(self, other: "Term | float") -> "Term":
        return self.apply("add", other)

    def __sub__(self, other: "Term | float") -> "Term":
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> "Term":
        return self.builder.apply("sub", other, self)

    def __mul__(self, other: "Term | float") -> "Term":
        return self.apply("mul", other)

    def __truediv__(self, other: "Term | float") -> "Term":
        return self.apply("div", other)

    def to(self, dtype: str) -> "Term":
        if dtype == self.dtype:
            return self
        if self.value.op == "constant" and (dtype in FLOATS or self.dtype not in FLOATS):
            return self.builder.constant(self.value.number, dtype, self.shape)
        if self.value.op == "cast" and self.dtype == "float32":
            source = self.builder.term(self.value.args[0])
            if source.dtype == dtype and dtype in HALVES:
                return source
        return self._derive("cast", self.shape, dtype=dtype)

    def reshape(self, shape: Sequence[Size]) -> "Term":
        if sizes.product(shape) != sizes.product(self.shape):
            raise DeclinedError("sizes that cannot be proved equal")
        return self if tuple(shape) == self.shape else self._derive("reshape", shape)

    def expand(self, shape: Sequence[Size]) -> "Term":
        if tuple(shape) != _broadcast_shape([self.shape, tuple(shape)]):
            raise DeclinedError("sizes that cannot be proved equal")
        return self if tuple(shape) == self.shape else self._derive("expand", shape)

    def permute(self, dims: Sequence[int]) -> "Term":
        if list(dims) == sorted(dims):
            return self
        return self._derive("permute", [self.shape[dim] for dim in dims], tuple(dims))

    def narrow(self, dim: int, start: Size, length: Size, step: Size = 1) -> "Term":
        if (start, length, step) == (0, self.shape[dim], 1):
            return self
        return self._derive("slice", replaced(self.shape, dim, length), (dim, start, step))

    def reduce(self, op: str, dims: Sequence[int]) -> "Term":
        dims = tuple(sorted(dim for dim in dims if self.shape[dim] != 1))
        shape = [1 if dim in dims else size for dim, size in enumerate(self.shape)]
        return self._derive(op, shape, dims) if dims else self

    def count(self, dims: Sequence[int]) -> "Term":
        return self.builder.size_as_float(sizes.product(self.shape[dim] for dim in dims))

    def mean(self, dims: Sequence[int]) -> "Term":
        return self.reduce("sum", dims) / self.count(dims)

    def _derive(
        self, op: str, shape: Sequence[Size], attr: tuple[Any, ...] = (), dtype: str | None = None
    ) -> "Term":
        if self.value.op == "constant" and op in VIEWS:
            return self.builder.add(self.value._replace(shape=tuple(shape)))
        return self.builder.add(
            Value(op, (self.position,), tuple(shape), dtype or self.dtype, attr)
        )


class Builder:
    def __init__(
        self, device: torch.device, symbols: Mapping[Any, Node], describe: Callable[[Node], Any]
    ) -> None:
        self.device = device
        self.symbols = symbols
        """The node that gives each symbol of the graph's sizes."""
        self.describe = describe
        self.values: list[Value] = []
        self.arguments: list[Node] = []
        self.lowered: dict[Node, Any] = {}
        """The term, or terms, of each node inside the region."""
        self._positions: dict[Value, int] = {}
        self._passed: dict[tuple[str, Node], Term] = {}

    def term(self, position: int) -> Term:
        return Term(self, position, self.values[position])

    def add(self, value: Value) -> Term:
        position = self._positions.setdefault(value, len(self.values))
        if position == len(self.values):
            self.values.append(value)
        return Term(self, position, value)

    def argument(self, op: str, node: Node, shape: Shape, dtype: str, *attr: str) -> Term:
        if (op, node) not in self._passed:
            value = Value(op, (), shape, dtype, (len(self.arguments), *attr))
            self._passed[op, node] = self.add(value)
            self.arguments.append(node)
        return self._passed[op, node]

    def tensor_argument(self, node: Node) -> Term:
        description: Description = self.describe(node).check()
        if description.device != self.device:
            raise DeclinedError("tensors on different devices")
        return self.argument("tensor", node, self.shape(description.shape), description.dtype)

    def constant(self, number: float, dtype: str, shape: Shape = ()) -> Term:
        return self.add(Value("constant", (), shape, dtype, (repr(_converted(number, dtype)),)))

    def size_as_float(self, size: Size) -> Term:
        if isinstance(size, int):
            return self.constant(size, "float32")
        return self.add(Value("size", (), (), "float32", (size,)))

    def apply(self, op: str, *operands: Term | float) -> Term:
        typed = operands[1:] if op == "where" else operands
        dtype = next(operand.dtype for operand in typed if isinstance(operand, Term))
        terms = [o if isinstance(o, Term) else self.constant(o, dtype) for o in operands]
        if not (OPS[op].floats if dtype in ("float32", "bool") else OPS[op].ints):
            raise DeclinedError(f"{op} in {dtype}")
        shape = _broadcast_shape([term.shape for term in terms])
        args = tuple(term.position for term in terms)
        return self.add(Value(op, args, shape, OPS[op].result or dtype))

    def cat(self, parts: Sequence[Term], dim: int) -> Term:
        parts = [part for part in parts if part.shape[dim] != 0]
        shape = replaced(parts[0].shape, dim, sum(part.shape[dim] for part in parts))
        if any(replaced(part.shape, dim, shape[dim]) != shape for part in parts):
            raise DeclinedError("sizes that cannot be proved equal")
        args = tuple(part.position for part in parts)
        return self.add(Value("cat", args, shape, parts[0].dtype, (dim,))) if args[1:] else parts[0]

    def shape(self, given: Sequence[Any]) -> Shape:
        return tuple([size if type(size) is int else self.size(size) for size in given])

    def size(self, given: Any) -> Size:
        """From an int, a SymInt or a node that gives one."""
        number = self.describe(given) if isinstance(given, Node) else given
        return number if isinstance(number, int) else self._from_sympy(number.node.expr)

    def _from_sympy(self, expr: Any) -> Size:
        if expr.is_Integer:
            return int(expr)
        if expr.is_Symbol:
            if expr not in self.symbols:
                raise DeclinedError("a size that depends on data, or may be negative")
            return sizes.argument(
                *self.argument("symbol", self.symbols[expr], (), "int64").value.attr
            )
        name = _SIZE_FUNCTIONS.get(type(expr).__name__)
        is_power = expr.is_Pow and expr.exp.is_Integer and expr.exp > 0
        if not (expr.is_Add or expr.is_Mul or is_power or (name and len(expr.args) == 2)):
            raise DeclinedError(f"a size that uses {type(expr).__name__}")
        parts = [self._from_sympy(arg) for arg in expr.args]
        if name:
            return sizes.function(name, *parts)
        if is_power:
            return sizes.product([parts[0]] * int(expr.exp))
        return sum(parts) if expr.is_Add else sizes.product(parts)

    def finish(self, outputs: Sequence[Output]) -> tuple[tuple[Value, ...], tuple[Output, ...]]:
        """The values that the outputs need, and the arguments."""
        live = {output.value for output in outputs}
        for position in reversed(range(len(self.values))):
            if position in live or self.values[position].op in ARGUMENTS:
                live.update((position, *self.values[position].args))
        moved = {old: new for new, old in enumerate(sorted(live))}
        values = [self.values[old] for old in moved]
        return (
            tuple(value._replace(args=tuple(moved[arg] for arg in value.args)) for value in values),
            tuple(output._replace(value=moved[output.value]) for output in outputs),
        )


def replaced(shape: Shape, dim: int, size: Size) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


def _broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if result[dim] == 1:
                result[dim] = size
            elif size not in (1, result[dim]):
                raise DeclinedError("sizes that cannot be proved equal")
    return tuple(result)


def _converted(number: float, dtype: str) -> float:
    if dtype == "bool":
        return int(bool(number))
    if dtype not in FLOATS:
        limit = 2**31 if dtype == "int32" else 2**63
        if not -limit <= number < limit:
            raise DeclinedError(f"a number outside the range of {dtype}")
        return int(number)
    single = _rounded(float(number), "<f")
    if dtype == "float16":
        return _rounded(single, "<e")
    if dtype == "bfloat16" and math.isfinite(single):
        (bits,) = struct.unpack("<I", struct.pack("<f", single))
        bits = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
        return struct.unpack("<f", struct.pack("<I", bits))[0]
    return single


def _rounded(number: float, layout: str) -> float:
    try:
        return struct.unpack(layout, struct.pack(layout, number))[0]
    except OverflowError:
        return math.copysign(math.inf, number)
