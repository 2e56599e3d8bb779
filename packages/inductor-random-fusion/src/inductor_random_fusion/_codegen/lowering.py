"""Lowers a draw to Inductor's pointwise IR, where it fuses like any other elementwise op."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from .. import _compat
from .._compat import V, ir, lowering, ops
from .._draws.formulas import FORMULAS, Block, locate
from .._draws.intrinsics import Intrinsic
from .._draws.recipe import Int, Recipe
from .._runtime import operators
from .cpp import CPP_INTRINSICS

_REGISTER_CLASSES = {torch.int32: "r", torch.int64: "l", torch.float32: "f", torch.float64: "d"}

# From this many elements a thread, computing a block per element costs more than a launch does.
STAGING_DEPTH = 16


def _constant(value: float | Int, dtype: torch.dtype) -> "_Value":
    if isinstance(value, sympy.Expr) and not value.is_number:
        return _index(value, dtype)
    return _Value(
        ops.constant(float(value) if dtype.is_floating_point else int(value), dtype), dtype
    )


def _index(expression: Int, dtype: torch.dtype) -> "_Value":
    # Triton gives an index the kernel's index type, whatever is asked for.
    return _Value(ops.to_dtype(ops.index_expr(expression, dtype), dtype), dtype)


def _unary(name: str) -> Callable[["_Value"], "_Value"]:
    return lambda self: _Value(getattr(ops, name)(self.traced), self.dtype)


def _binary(name: str, dtype: torch.dtype | None = None) -> Callable[["_Value", Any], Any]:
    def apply(self: "_Value", other: Any) -> "_Value":
        if not isinstance(other, _Value):
            other = _constant(other, self.dtype)
        return _Value(getattr(ops, name)(self.traced, other.traced), dtype or self.dtype)

    return apply


@dataclass(eq=False)
class _Value:
    """A value inside a kernel, with the operators of a tensor that the formulas use."""

    traced: Any
    dtype: torch.dtype

    __add__, __sub__, __mul__ = _binary("add"), _binary("sub"), _binary("mul")
    __truediv__ = _binary("truediv")
    # No formula depends on how negative numbers divide.
    __floordiv__, __mod__ = _binary("truncdiv"), _binary("mod")
    __and__, __or__ = _binary("bitwise_and"), _binary("bitwise_or")
    __xor__ = _binary("bitwise_xor")
    __lshift__, __rshift__ = _binary("bitwise_left_shift"), _binary("bitwise_right_shift")
    __lt__, __le__ = _binary("lt", torch.bool), _binary("le", torch.bool)
    __gt__, __ge__ = _binary("gt", torch.bool), _binary("ge", torch.bool)
    __eq__ = _binary("eq", torch.bool)
    log, sqrt, sin, cos = map(_unary, ("log", "sqrt", "sin", "cos"))

    def to(self, dtype: torch.dtype) -> "_Value":
        if dtype == self.dtype:
            return self
        traced = ops.to_dtype(self.traced, dtype, src_dtype=self.dtype, use_compute_types=False)
        return _Value(traced, dtype)

    def view(self, dtype: torch.dtype) -> "_Value":
        return _Value(ops.to_dtype_bitcast(self.traced, dtype, self.dtype), dtype)

    def int(self) -> "_Value":
        return self.to(torch.int32)

    def long(self) -> "_Value":
        return self.to(torch.int64)


def _assemble(text: str, *operands: _Value) -> _Value:
    dtype = operands[-1].dtype
    classes = [_REGISTER_CLASSES[operand.dtype] for operand in operands]
    traced = ops.inline_asm_elementwise(
        *(operand.traced for operand in operands),
        asm=text,
        constraints=",".join([f"={classes[-1]}", *classes]),
        dtype=dtype,
    )
    return _Value(traced, dtype)


class _KernelMachine:
    def __init__(self, reservation: Any, slot: Int) -> None:
        self._on_gpu = reservation.get_device().type == "cuda"
        self.seed = self._load(reservation, sympy.Integer(0))
        self.position = self._load(reservation, sympy.sympify(slot) + 1)

    @staticmethod
    def _load(reservation: Any, index: sympy.Expr) -> _Value:
        if index.is_number:  # Makes the index an argument, so that kernels can be shared.
            return _Value(ops.load_seed(reservation.get_name(), int(index)), torch.int64)
        return _Value(reservation.make_loader()([index]), torch.int64)

    constant = staticmethod(_constant)

    def where(self, condition: _Value, chosen: _Value, other: _Value) -> _Value:
        return _Value(ops.where(condition.traced, chosen.traced, other.traced), chosen.dtype)

    def call(self, intrinsic: Intrinsic, *operands: _Value) -> _Value:
        if not self._on_gpu:
            return (
                _assemble(intrinsic.cpp, *operands) if intrinsic.cpp else intrinsic.plain(*operands)
            )
        if callable(intrinsic.ptx):
            return intrinsic.ptx(_assemble, *operands)
        bits = operands[-1].dtype.itemsize * 8
        return _assemble(intrinsic.ptx.replace("TYPE", f"f{bits}"), *operands)


def _pointwise(
    reservation: Any,
    slot: Int,
    recipe: Recipe,
    ranges: Sequence[Int],
    find_block: Callable[[_KernelMachine, Sequence[Int]], Block],
) -> Any:
    def element(coordinates: Sequence[Int]) -> Any:
        block = find_block(_KernelMachine(reservation, slot), coordinates)
        value = FORMULAS[recipe.formula](block, recipe)
        if value.dtype == recipe.dtype:
            return value.traced
        return ops.to_dtype(value.traced, recipe.dtype, src_dtype=value.dtype)

    return ir.Pointwise.create(
        device=reservation.get_device(), dtype=recipe.dtype, inner_fn=element, ranges=list(ranges)
    )


def _staged(reservation: Any, slot: Int, size: Sequence[Int], recipe: Recipe) -> Any:
    """Draw into a buffer, for a spread that puts the elements of a block far apart.

    No thread of a neighbour's kernel holds two such elements. Here the members of a block are
    separate nodes over the same blocks, which Inductor joins into one kernel.
    """
    per_block, _, threads = recipe.spread
    count = sympy.prod(size)
    steps = _compat.FloorDiv(count + threads * per_block - 1, threads * per_block)

    def member_of_each_block(member: int) -> Any:
        def find_block(machine: _KernelMachine, coordinates: Sequence[Int]) -> Block:
            step, _, thread = coordinates
            position = machine.position + _index(step, torch.int64)
            thread = _index(thread, torch.int32)
            return Block(machine, position, thread, _constant(member, torch.int32))

        return _pointwise(
            reservation, slot, recipe, (steps, sympy.S.One, sympy.Integer(threads)), find_block
        )

    members = [member_of_each_block(member) for member in range(per_block)]
    padded = _compat.concatenate(members, 1)
    return lowering.as_strided(padded, size, ir.FlexibleLayout.contiguous_strides(size))


def _lower_draw(
    reservation: Any, slot: Int, size: list[Int], index_stride: list[Int], *fields: Any
) -> Any:
    if not _can_generate_code(reservation.get_device()):
        fallback = lowering.fallback_handler(operators.draw, add_to_fallback_set=False)
        return fallback(reservation, slot, size, index_stride, *fields)
    recipe = Recipe.from_arguments(*fields)
    size = [sympy.sympify(length) for length in size]
    count = sympy.sympify(math.prod(size))
    reservation.realize()
    _, run, threads = recipe.spread
    row_major = ir.FlexibleLayout.contiguous_strides(size) == list(index_stride)
    # Both ways give the same values, so a hint needs no guard.
    if threads and run == 1 and row_major and _compat.hint(count) >= STAGING_DEPTH * threads:
        return _staged(reservation, slot, size, recipe)
    narrow = V.graph.sizevars.guard_or_false(sympy.Lt(count, 2**31))

    def find_block(machine: _KernelMachine, coordinates: Sequence[Int]) -> Block:
        index = sum(map(sympy.Mul, coordinates, index_stride), sympy.S.Zero)
        return locate(machine, recipe.spread, _index(index, torch.int32 if narrow else torch.int64))

    result = _pointwise(reservation, slot, recipe, size, find_block)
    result.realize()  # Or a consumer that broadcasts it would draw every element many times.
    return result


def _can_generate_code(device: torch.device) -> bool:
    if device.type == "cuda":
        return _compat.inductor_config.cuda_backend == "triton"
    return _compat.inductor_config.cpu_backend == "cpp" and CPP_INTRINSICS.is_enabled()


lowering.register_lowering(operators.draw, type_promotion_kind=None)(_lower_draw)

# Stock always decomposes this op, so torch 2.11 has no way to call it.
_RRELU = torch.ops.aten.rrelu_with_noise_functional.default
if _RRELU not in lowering.lowerings:
    lowering.make_fallback(_RRELU, warn=False, override_decomp=True)
