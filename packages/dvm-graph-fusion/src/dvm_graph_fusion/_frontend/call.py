"""One FX node, as a lowering rule sees it: operands on demand, by eager's promotion rules."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from .._ir.builder import Term
from .._ir.dtypes import FLOAT64, INT64, Category, DType, dtype_named
from .._ir.errors import DeclinedError
from .._ir.sizes import Shape
from .description import Description
from .node_builder import GraphBuilder

_LARGEST_FLOAT32 = torch.finfo(torch.float32).max


class Call:
    """A term for a 16-bit node may be float32, holding the value before it is rounded."""

    def __init__(
        self, builder: GraphBuilder, node: Node, results: list[Description | None]
    ) -> None:
        self.builder = builder
        self.target = builder.target
        self.node = node
        self.results = results
        self.result = next(result for result in results if result is not None)
        self.dtype = self.result.dtype

    @property
    def shape(self) -> Shape:
        return self.builder.shape(self.result.shape)

    def dtype_of(self, node: Node) -> DType:
        return self.builder.describe(node).dtype

    def held(self, node: Node) -> Term:
        """A tensor operand as it is, for ops that only move values."""
        return self.builder.lowered.get(node) or self.builder.tensor_argument(node)

    def get(self, operand: Any, dtype: DType | None = None, exact: bool = False) -> Term:
        """An operand promoted to ``dtype``, the result's by default, ready to compute with.

        ``exact`` applies each 16-bit rounding that eager would have.
        """
        dtype = dtype or self.dtype
        wide = dtype.computed_in
        if isinstance(operand, bool | int | float):
            if _LARGEST_FLOAT32 < abs(operand) < math.inf and dtype is not FLOAT64:
                raise DeclinedError("a number outside the range of float32")
            return self.builder.constant(operand, dtype if exact else wide).to(wide)
        if not isinstance(operand, Node):
            raise DeclinedError(f"an operand of type {type(operand).__name__}")
        term = self._number(operand, dtype)
        if term is None:
            term = self.held(operand)
            if exact:
                term = term.to(self.dtype_of(operand))
            exact |= not term.dtype.is_floating and bool(term.shape)
        return term.to(dtype if exact else wide).to(wide)

    def optional(self, operand: Node | None) -> Term | None:
        return None if operand is None else self.get(operand, self.dtype.computed_in)

    def _number(self, node: Node, dtype: DType) -> Term | None:
        """A term for an operand that the host reads at each launch."""
        value = self.builder.describe(node)
        if isinstance(value, Description):
            is_read_by_kernels = value.device == self.target.device and dtype is FLOAT64
            if is_read_by_kernels or not value.is_host_number(self.target.device):
                return None
            # Dynamo passes a float as a float64 tensor and casts it, which a launch does anyway.
            if str(node.target) == "prims.convert_element_type.default":
                (source,) = node.all_input_nodes
                dtypes = self.builder.describe(source).torch_dtype, value.torch_dtype
                if dtypes == (torch.float64, torch.float32) and dtype is not FLOAT64:
                    return self._number(source, dtype)
            is_float = value.dtype.is_floating
        elif isinstance(value, torch.SymFloat | torch.SymInt | float | int):
            is_float = isinstance(value, torch.SymFloat | float)
        else:
            raise DeclinedError(f"an operand of type {type(value).__name__}")
        if is_float and not dtype.is_floating:
            if isinstance(value, Description) and value.device == self.target.device:
                return None
            raise DeclinedError(f"a float64 number as {dtype}")
        form = "tensor" if isinstance(value, Description) else "number"
        held_as = dtype.register.dtype if is_float else INT64
        return self.builder.argument("scalar", node, (), held_as, form)

    def rounded(self, operand: Any) -> Term:
        """An operand that eager converts to the result's dtype before it computes."""
        return self.get(operand, exact=True)

    def common_dtype(self, *operands: Any) -> DType:
        """Tensors decide; zero-dimensional ones, then numbers, only raise the category."""
        by_priority: list[list[torch.dtype]] = [[], [], []]
        for operand in operands:
            value = self.builder.describe(operand) if isinstance(operand, Node) else operand
            if isinstance(value, Description):
                by_priority[0 if value.shape else 1].append(value.torch_dtype)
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
        return dtype_named(common)


def _category(dtype: torch.dtype) -> Category:
    if dtype.is_complex:
        raise DeclinedError("a complex operand")
    if dtype.is_floating_point:
        return Category.FLOATING
    return Category.BOOL if dtype == torch.bool else Category.INTEGER


def dims_of(term: Term, dims: int | Sequence[int] | None) -> list[int]:
    """Reduction dims, made positive. None or an empty list means all."""
    rank = len(term.shape)
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    if not all(isinstance(dim, int) for dim in listed):
        raise DeclinedError("a dim that is not a constant")
    return sorted(dim % rank for dim in listed) if rank else []
