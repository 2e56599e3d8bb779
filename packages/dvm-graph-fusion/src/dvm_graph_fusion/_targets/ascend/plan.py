"""Divides a program between the host and its kernels.

The host reshapes and permutes arguments and results, and works out the values that are one
number. Kernels do the rest.
"""

import enum
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ... import _compat
from ..._ir.dtypes import INT64
from ..._ir.errors import DeclinedError
from ..._ir.program import Output, Program
from ..._ir.reference import interpret
from ..._ir.sizes import Shape, Size, evaluate, evaluate_all, product
from . import support
from .simplify import padded, simplify
from .stages import Input, cut

NumberReader = Callable[[Sequence[Any]], Any]


class Load(enum.Enum):
    CONTIGUOUS = enum.auto()
    STRIDED = enum.auto()
    TRANSPOSED = enum.auto()
    """A matrix that is passed with its last two dims swapped."""


class Plan:
    """Raises ``DeclinedError`` for a program outside Ascend's rules."""

    def __init__(self, name: str, program: Program, is_950: bool, args: Sequence[Any]) -> None:
        self.name = name
        support.check_values(program.values, is_950)
        self.program, self.is_950 = simplify(program), is_950
        self.values = values = self.program.values
        support.check_values(values, is_950)
        self.numbers = support.host_numbers(values)
        self.stored = [
            support.before_reshapes(self.values, output.value) for output in self.program.outputs
        ]

        needed, self._computed = set(self.stored), list[int]()
        for position in reversed(range(len(values))):
            is_argument = values[support.before_reshapes(self.values, position)].op == "tensor"
            if position in needed and position not in self.numbers and not is_argument:
                self._computed.insert(0, position)
                needed.update(values[position].args)
        self.stages = cut(values, self._computed, self.stored, self.numbers.__contains__)
        if not all(stage.inputs for stage in self.stages):
            raise DeclinedError("a kernel that reads no tensor")
        if is_950 and any(values[position].dtype is INT64 for position in self.stored):
            raise DeclinedError("int64 on an Ascend 950")
        self.order = self._dim_order(needed, args)
        self.dynamic_sizes = {
            size for value in values for size in value.shape if not isinstance(size, int)
        }
        self.is_dynamic = any(value.op in ("symbol", "scalar") for value in values)

    def in_kernel(self, shape: Shape) -> Shape:
        """A value's shape, with its dims in the kernel's order."""
        if self.order is None:
            return shape
        shape = padded(shape, len(self.order))
        return tuple(shape[dim] for dim in self.order)

    def tensor_for(self, wanted: Input, args: Sequence[Any]) -> tuple[torch.Tensor, Load]:
        """The tensor to pass to the kernel, and how the kernel is to load it."""
        value = self.values[wanted.value]
        tensor = args[self.values[support.before_reshapes(self.values, wanted.value)].attr[0]]
        if self.order is not None:
            shape = evaluate_all(padded(value.shape, len(self.order)), args)
            tensor = tensor.reshape(shape).permute(self.order)
        elif value.op == "reshape":
            tensor = tensor.reshape(evaluate_all(value.shape, args))
        if wanted.for_product:
            if tensor.dim() > 1 and self._goes_transposed(value.shape, tensor):
                return tensor.mT.contiguous(), Load.TRANSPOSED
        elif not tensor.is_contiguous():
            has_rows = tensor.stride(-1) == 1 and tensor.shape[-1] != 1
            if has_rows and value.dtype.size in (2, 4):
                return tensor, Load.STRIDED
        return tensor.contiguous(), Load.CONTIGUOUS

    def result_for(self, number: int, stored: torch.Tensor, args: Sequence[Any]) -> torch.Tensor:
        """An output, from what the kernel stored for it."""
        output = self.program.outputs[number]
        shape = evaluate_all(self.values[output.value].shape, args)
        strides = evaluate_all(output.strides, args)
        if self.order is not None:
            stored = stored.permute([self.order.index(dim) for dim in range(len(self.order))])
        if stored.shape == shape and stored.stride() == strides:
            return stored.detach() if _compat.is_view(stored) else stored
        stored = stored.reshape(shape)
        if support.same_layout(shape, stored.stride(), strides):
            # Autograd refuses to let a caller modify what it knows to be a view.
            return stored.as_strided(shape, strides).detach()
        return stored.new_empty_strided(shape, strides).copy_(stored)

    def number_reader(self, position: int) -> NumberReader:
        """Gives an int for an integer value, and a float for any other."""
        value = self.values[position]
        convert = value.dtype.register.number
        if value.op == "constant":
            return lambda args: convert(value.number)
        if value.op == "scalar":
            return lambda args: convert(args[value.attr[0]])
        if value.op == "size":
            return lambda args: convert(evaluate(value.attr[0], args))
        sources = sorted(self._sources(position))
        values = tuple(
            self.values[p]._replace(shape=(), args=tuple(map(sources.index, self.values[p].args)))
            for p in sources
        )
        outputs = (Output(len(values) - 1, ()),)
        on_host = replace(self.program, device="cpu", values=values, outputs=outputs)
        return lambda args: convert(interpret(on_host, args)[0])

    def _sources(self, position: int) -> set[int]:
        sources = {position}
        for earlier in range(position, -1, -1):
            if earlier in sources:
                sources.update(self.values[earlier].args)
        return sources

    def _goes_transposed(self, shape: Sequence[Size], matrix: torch.Tensor) -> bool:
        as_given, swapped = (support.fits_stored_row(shape[dim], self.is_950) for dim in (-1, -2))
        return not as_given or (swapped and support.is_transposed(matrix.shape, matrix.stride()))

    def _dim_order(self, positions: set[int], args: Sequence[Any]) -> tuple[int, ...] | None:
        """DVM stores contiguously, so a kernel takes dims in the order of its largest output's."""
        if any(self.values[position].op in ("matmul", "reshape") for position in self._computed):
            return None
        shapes = [self.values[output.value].shape for output in self.program.outputs]
        largest = max(range(len(shapes)), key=lambda n: evaluate(product(shapes[n]), args))
        rank = max(len(self.values[position].shape) for position in positions)
        shape, strides = shapes[largest], self.program.outputs[largest].strides
        if support.is_contiguous(shape, strides) or len(shape) != rank:
            return None
        if padded(self.values[self.stored[largest]].shape, rank) != shape:
            return None
        return tuple(sorted(range(rank), key=lambda dim: -evaluate(strides[dim], args)))
