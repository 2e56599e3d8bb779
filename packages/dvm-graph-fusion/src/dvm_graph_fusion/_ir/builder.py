"""Builds a program's values from arithmetic on terms."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import _compat
from . import sizes
from .dtypes import BOOL, FLOAT8_E4M3, FLOAT32, FLOAT64, INT64, DType
from .errors import DeclinedError
from .ops import OPS, REDUCTIONS
from .program import ARGUMENTS, VIEWS, Output, Value
from .reference import torch_dtype
from .sizes import Shape, Size, at_most, broadcast_shape, replaced

# Every device rounds these alike, so on constants they are done at once.
_FOLDED = ("add", "sub", "mul", "div", "reciprocal", "maximum")
EXACT_FLOAT_INTEGERS = 2**24
_UNEQUAL_SIZES = "sizes that cannot be proved equal"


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
    def dtype(self) -> DType:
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

    def to(self, dtype: DType) -> "Term":
        if dtype is self.dtype:
            return self
        if self.value.op == "constant" and (dtype.is_floating or not self.dtype.is_floating):
            return self.builder.constant(self.value.number, dtype, self.shape)
        if self.value.op == "cast" and dtype.is_reduced and self.dtype is dtype.computed_in:
            source = self.builder.term(self.value.args[0])
            if source.dtype is dtype:
                return source
        term = self
        if dtype is FLOAT8_E4M3 and math.isfinite(_rounded("1000", dtype)):
            # The machines overflow to NaN, as torch did before it began to saturate.
            most = _rounded("1000", dtype)
            term = self.to(FLOAT32).apply("minimum", most).apply("maximum", -most)
        return term._derive("cast", self.shape, dtype=dtype)

    def bitcast(self, dtype: DType) -> "Term":
        return self if dtype is self.dtype else self._derive("bitcast", self.shape, dtype=dtype)

    def reshape(self, shape: Sequence[Size]) -> "Term":
        if sizes.product(shape) != sizes.product(self.shape):
            raise DeclinedError(_UNEQUAL_SIZES)
        return self if tuple(shape) == self.shape else self._derive("reshape", shape)

    def expand(self, shape: Sequence[Size]) -> "Term":
        if tuple(shape) != broadcast_shape([self.shape, tuple(shape)]):
            raise DeclinedError(_UNEQUAL_SIZES)
        return self if tuple(shape) == self.shape else self._derive("expand", shape)

    def permute(self, dims: Sequence[int]) -> "Term":
        if list(dims) == sorted(dims):
            return self
        return self._derive("permute", [self.shape[dim] for dim in dims], tuple(dims))

    def narrow(self, dim: int, start: Size, length: Size, step: Size = 1) -> "Term":
        if (start, length, step) == (0, self.shape[dim], 1):
            return self
        return self._derive("slice", replaced(self.shape, dim, length), (dim, start, step))

    def flip(self, dim: int) -> "Term":
        size = self.shape[dim]
        return self if size == 1 else self.narrow(dim, size - 1, size, -1)

    def reduce(self, op: str, dims: Sequence[int]) -> "Term":
        dims = tuple(sorted(dim for dim in dims if self.shape[dim] != 1))
        if op == "sum" and len(dims) > 1 and self._has_like_rows(dims[-1]):
            return self.reduce(op, dims[-1:]).reduce(op, dims[:-1])
        if op == "sum" and not dims and self.dtype.is_floating:
            return self + 0  # A sum starts from zero, so it is never -0.0.
        shape = [1 if dim in dims else size for dim, size in enumerate(self.shape)]
        return self._derive(op, shape, dims) if dims else self

    def _has_like_rows(self, dim: int) -> bool:
        """Whether rows of this shape are reduced already, so that their sums could share a pass."""
        values = self.builder.values
        return dim == len(self.shape) - 1 and any(
            value.op in REDUCTIONS
            and value.attr == (dim,)
            and values[value.args[0]].shape == self.shape
            for value in values
        )

    def gather(self, dim: int, index: "Term", nested: bool = False) -> "Term":
        """If ``dim`` is several dims of an argument, they are first copied into one.

        ``nested`` says that their strides let them be read in place. A call where they do not runs
        on the reference interpreter.
        """
        args, attr = (self.position, index.position), (dim, "nested") if nested else (dim,)
        return self.builder.add(Value("gather", args, index.shape, self.dtype, attr))

    def place(self, source: "Term", starts: Sequence[Size], steps: Sequence[Size]) -> "Term":
        if source.shape == self.shape:
            return source
        args = self.position, source.position
        return self.builder.add(Value("place", args, self.shape, self.dtype, (*starts, *steps)))

    def scatter(self, dim: int, index: "Term", source: "Term") -> "Term":
        args = self.position, index.position, source.position
        return self.builder.add(Value("scatter", args, self.shape, self.dtype, (dim,)))

    def count(self, dims: Sequence[int]) -> "Term":
        size = sizes.product(self.shape[dim] for dim in dims)
        return self.builder.size_as(size, FLOAT64 if self.dtype is FLOAT64 else FLOAT32)

    def mean(self, dims: Sequence[int]) -> "Term":
        return self.reduce("sum", dims) / self.count(dims)

    def _derive(
        self, op: str, shape: Sequence[Size], attr: tuple[Any, ...] = (), dtype: DType | None = None
    ) -> "Term":
        if self.value.op == "constant" and op in VIEWS:
            return self.builder.add(self.value._replace(shape=tuple(shape)))
        return self.builder.add(
            Value(op, (self.position,), tuple(shape), dtype or self.dtype, attr)
        )


class Builder:
    def __init__(self) -> None:
        self.values: list[Value] = []
        self._positions: dict[Value, int] = {}

    def term(self, position: int) -> Term:
        return Term(self, position, self.values[position])

    def add(self, value: Value) -> Term:
        position = self._positions.setdefault(value, len(self.values))
        if position == len(self.values):
            self.values.append(value)
        return Term(self, position, value)

    def constant(self, number: float, dtype: DType, shape: Shape = ()) -> Term:
        return self.add(Value("constant", (), shape, dtype, (repr(_converted(number, dtype)),)))

    def size_as(self, size: Size, dtype: DType) -> Term:
        if isinstance(size, int):
            return self.constant(size, dtype)
        return self.add(Value("size", (), (), dtype.register.dtype, (size,))).to(dtype)

    def positions(self, count: Size) -> Term:
        """0, 1, 2 ... in int64. A call with over 2^24 runs on the reference interpreter."""
        if at_most(EXACT_FLOAT_INTEGERS + 1, count):
            raise DeclinedError("a range whose numbers may be over 2^24")
        return self.add(Value("iota", (), (count,), INT64))

    def range(self, start: int, count: Size, step: int) -> Term:
        """Of integers, in float32."""
        if type(count) is not int or abs(start) + count * abs(step) > EXACT_FLOAT_INTEGERS:
            raise DeclinedError("a range whose numbers may be over 2^24")
        steps = self.add(Value("iota", (), (count,), FLOAT32))
        return steps if (start, step) == (0, 1) else steps * step + start

    def apply(self, op: str, *operands: Term | float) -> Term:
        typed = operands[1:] if op == "where" else operands
        dtype = next(operand.dtype for operand in typed if isinstance(operand, Term))
        terms = [o if isinstance(o, Term) else self.constant(o, dtype) for o in operands]
        if dtype.is_reduced or not OPS[op].expression(dtype.register):
            raise DeclinedError(f"{op} in {dtype}")
        shape = broadcast_shape([term.shape for term in terms])
        if shape is None:
            raise DeclinedError(_UNEQUAL_SIZES)
        if op in _FOLDED and dtype is FLOAT32 and all(t.value.op == "constant" for t in terms):
            return self.constant(_folded(op, *(t.value.attr[0] for t in terms)), dtype, shape)
        if op == "add" and dtype.is_integer:
            for zero, other in (terms, terms[::-1]):
                if zero.value.op == "constant" and zero.value.number == 0:
                    return other.expand(shape)
        args = tuple(term.position for term in terms)
        return self.add(Value(op, args, shape, OPS[op].result or dtype))

    def cat(self, parts: Sequence[Term], dim: int) -> Term:
        parts = [part for part in parts if part.shape[dim] != 0]
        shape = replaced(parts[0].shape, dim, sum(part.shape[dim] for part in parts))
        if any(replaced(part.shape, dim, shape[dim]) != shape for part in parts):
            raise DeclinedError(_UNEQUAL_SIZES)
        args = tuple(part.position for part in parts)
        return self.add(Value("cat", args, shape, parts[0].dtype, (dim,))) if args[1:] else parts[0]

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


def _converted(number: float, dtype: DType) -> float:
    if dtype is BOOL:
        return int(bool(number))
    if dtype.is_floating:
        return _rounded(repr(float(number)), dtype)
    limits = torch.iinfo(torch_dtype(dtype))
    if not limits.min <= number < limits.max + 1:
        raise DeclinedError(f"a number outside the range of {dtype}")
    return int(number)


@functools.lru_cache(1024)
def _folded(op: str, *numbers: str) -> float:
    reference = OPS[op].reference
    assert reference is not None
    with _compat.without_tensor_modes():
        operands = [torch.tensor(float(n), dtype=torch.float32, device="cpu") for n in numbers]
        return reference(*operands).item()


@functools.lru_cache(1024)
def _rounded(number: str, dtype: DType) -> float:
    """The number is text, which tells 0.0 from -0.0."""
    with _compat.without_tensor_modes():
        exact = torch.tensor(float(number), dtype=torch.float64, device="cpu")
        return exact.to(torch_dtype(dtype)).item()
