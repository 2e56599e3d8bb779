"""One FX node, as a lowering rule sees it: operands on demand, by eager's promotion rules."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from .._ir.ops import FLOATS, HALVES, ITEM_SIZES
from .._ir.sizes import Shape
from .builder import Builder, Term
from .description import DeclinedError, Description, dtype_name


def computation_dtype(dtype: str) -> str:
    return "float32" if dtype in HALVES else dtype


class Call:
    """A term for a 16-bit node may be float32, holding the value before it is rounded."""

    def __init__(self, builder: Builder, results: list[Description | None]) -> None:
        self.builder = builder
        self.results = results
        self.result = next(result for result in results if result is not None)
        self.dtype = self.result.dtype

    @property
    def shape(self) -> Shape:
        return self.builder.shape(self.result.shape)

    def dtype_of(self, node: Node) -> str:
        return self.builder.describe(node).dtype

    def held(self, node: Node) -> Term:
        """A tensor operand as it is, for ops that only move values."""
        return self.builder.lowered.get(node) or self.builder.tensor_argument(node)

    def get(self, operand: Any, dtype: str | None = None, exact: bool = False) -> Term:
        """An operand promoted to ``dtype``, the result's by default, ready to compute with.

        ``exact`` applies each 16-bit rounding that eager would have.
        """
        dtype = dtype or self.dtype
        if dtype not in ITEM_SIZES:
            raise DeclinedError(f"dtype {dtype}")
        wide = computation_dtype(dtype)
        if isinstance(operand, bool | int | float):
            return self.builder.constant(operand, dtype if exact else wide).to(wide)
        if not isinstance(operand, Node):
            raise DeclinedError(f"an operand of type {type(operand).__name__}")
        term = self._number(operand, dtype)
        if term is None:
            term = self.held(operand)
            if exact:
                term = term.to(self.dtype_of(operand))
            exact |= term.dtype not in FLOATS and bool(term.shape)
        return term.to(dtype if exact else wide).to(wide)

    def optional(self, operand: Node | None) -> Term | None:
        return None if operand is None else self.get(operand, "float32")

    def _number(self, node: Node, dtype: str) -> Term | None:
        """A term for an operand that the host reads at each launch."""
        value = self.builder.describe(node)
        if isinstance(value, Description):
            is_host_scalar = not value.shape and value.device.type == "cpu" and not value.problem
            is_foreign = value.device != self.builder.device or value.dtype == "float64"
            if not (is_host_scalar and is_foreign):
                return None
            # Dynamo passes a float as a float64 tensor and casts it, which a launch does anyway.
            if str(node.target) == "prims.convert_element_type.default":
                (source,) = node.all_input_nodes
                if (self.dtype_of(source), value.dtype) == ("float64", "float32"):
                    return self._number(source, dtype)
            if value.dtype not in (*ITEM_SIZES, "float64"):
                raise DeclinedError(f"dtype {value.dtype}")
            is_float = value.dtype in (*FLOATS, "float64")
        elif isinstance(value, torch.SymFloat | torch.SymInt | float | int):
            is_float = isinstance(value, torch.SymFloat | float)
        else:
            raise DeclinedError(f"an operand of type {type(value).__name__}")
        if is_float and dtype not in FLOATS:
            raise DeclinedError(f"a float64 number as {dtype}")
        form = "tensor" if isinstance(value, Description) else "number"
        return self.builder.argument("scalar", node, (), "float32" if is_float else "int64", form)

    def fill(self, number: Any) -> Term:
        """A number that eager converts to the result's dtype, or refuses if it does not fit."""
        if self.dtype in FLOATS and isinstance(number, int | float):
            limit = torch.finfo(getattr(torch, self.dtype)).max
            if limit < abs(number) < float("inf"):
                raise DeclinedError(f"a number outside the range of {self.dtype}")
        return self.get(number, exact=True)

    def common_dtype(self, *operands: Any) -> str:
        """Tensors decide; zero-dimensional ones, then numbers, only raise the category."""
        by_priority: list[list[torch.dtype]] = [[], [], []]
        for operand in operands:
            value = self.builder.describe(operand) if isinstance(operand, Node) else operand
            if isinstance(value, Description):
                by_priority[0 if value.shape else 1].append(getattr(torch, value.dtype))
            elif isinstance(value, float | torch.SymFloat):
                by_priority[2].append(torch.get_default_dtype())
            else:
                by_priority[2].append(torch.bool if isinstance(value, bool) else torch.int64)
        common = None
        for dtypes in filter(None, by_priority):
            promoted = torch.promote_types(dtypes[0], dtypes[-1])
            if common is None or _category(promoted) > _category(common):
                common = promoted
        assert common is not None
        return dtype_name(common)


def _category(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


def dims_of(term: Term, dims: int | Sequence[int] | None) -> list[int]:
    """Reduction dims, made positive. None or an empty list means all."""
    rank = len(term.shape)
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    if not all(isinstance(dim, int) for dim in listed):
        raise DeclinedError("a dim that is not a constant")
    return sorted(dim % rank for dim in listed) if rank else []
