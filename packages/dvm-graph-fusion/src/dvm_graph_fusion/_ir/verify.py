"""Checks that a program keeps the rules that the compiler and the targets rely on."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .dtypes import BOOL, FLOAT32, INT32, INT64, REGISTER_TYPES, DType
from .errors import MalformedProgramError
from .ops import OPS, REDUCTIONS
from .program import ARGUMENTS, Output, Program, Value
from .reference import torch_dtype
from .sizes import FUNCTIONS, Polynomial, Shape, Size, broadcast_shape, product, replaced

Operands = Sequence[Value]


def verify(program: Program) -> None:
    """Raises ``MalformedProgramError``, naming the first value or output that breaks a rule."""
    place = "its header"
    try:
        _check_header(program)
        for position, value in enumerate(program.values):
            place = f"%{position} = {value.op}"
            _check_value(program, position, value)
        for number, output in enumerate(program.outputs):
            place = f"output {number}"
            _check_output(program, output)
    except (TypeError, ValueError) as problem:  # A TypeError is a field of the wrong form.
        raise MalformedProgramError(f"malformed program, at {place}: {problem}") from problem


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _is_index(number: Any, length: int) -> bool:
    return type(number) is int and 0 <= number < length


def _is_argument(program: Program, position: Any, op: str) -> bool:
    return _is_index(position, len(program.arguments)) and program.arguments[position].op == op


def _check_header(program: Program) -> None:
    _require(isinstance(program.device, str), "the device is not a name")
    # An accelerator's own package names it, and may not have been imported yet.
    kind, _, index = program.device.partition(":")
    _require(kind.isalnum() and (not index or index.isdigit()), "the device is not a name")
    _require(program.outputs, "it has no output")
    _require(all(isinstance(op, str) for op in program.origins), "an origin is not a name")
    positions = [value.attr[:1] for value in program.arguments]
    _require(positions == [(n,) for n in range(len(positions))], "arguments are out of order")
    are_tensors = all(_is_argument(program, position, "tensor") for position in program.donated)
    _require(are_tensors, "a donated argument is not a tensor")


def _check_value(program: Program, position: int, value: Value) -> None:
    _require(isinstance(value.dtype, DType), "its dtype is not in the table")
    _require(all(_is_index(arg, position) for arg in value.args), "an operand is not earlier")
    _check_sizes(program, value.shape)
    if value.op in ("size", "slice", "place"):
        is_flip = value.op == "slice" and value.attr[-1:] == (-1,)
        _check_sizes(program, value.attr[:-1] if is_flip else value.attr)
    operands = [program.values[arg] for arg in value.args]
    if value.op in OPS and OPS[value.op].reference:
        _check_elementwise(value, operands)
    elif value.op in REDUCTIONS:
        _check_reduction(value, *_exactly(1, operands, "operand"))
    else:
        _require(value.op in _CHECKS, "unknown op")
        _CHECKS[value.op](value, operands)


def _exactly(count: int, members: Sequence[Any], noun: str) -> Sequence[Any]:
    _require(len(members) == count, f"it takes {count} {noun}(s), not {len(members)}")
    return members


def _check_sizes(program: Program, sizes: Shape, may_be_negative: bool = False) -> None:
    for size in sizes:
        if not isinstance(size, Polynomial):
            _require(type(size) is int and (may_be_negative or size >= 0), f"a size of {size!r}")
            continue
        for monomial, coefficient in size.terms:
            _require(type(coefficient) is int, "a size with a coefficient that is not whole")
            for name, *operands in monomial:
                if name == "arg":
                    (position,) = operands
                    _require(_is_argument(program, position, "symbol"), "a size has no symbol")
                else:
                    _require(name in FUNCTIONS and len(operands) == 2, f"a size that uses {name!r}")
                    _check_sizes(program, tuple(operands), may_be_negative=True)


def _check_result(value: Value, shape: Shape | None, dtype: DType) -> None:
    _require(shape is not None, "its operands' shapes do not match")
    _require(value.shape == shape, f"its shape must be {list(shape or ())}")
    _require(value.dtype is dtype, f"its dtype must be {dtype}")


def _check_elementwise(value: Value, operands: Operands) -> None:
    op = OPS[value.op]
    dtypes = [operand.dtype for operand in _exactly(op.arity, operands, "operand")]
    _exactly(0, value.attr, "attribute")
    if op.name == "where":
        _require(dtypes.pop(0) is BOOL, "its condition is not bool")
    _require(len(set(dtypes)) == 1, "its operands differ in dtype")
    dtype = dtypes[0]
    _require(not dtype.is_reduced and op.expression(dtype.register), f"it cannot take {dtype}")
    shape = broadcast_shape([operand.shape for operand in operands])
    _check_result(value, shape, op.result or dtype)


def _check_reduction(value: Value, operand: Value) -> None:
    dims = value.attr
    are_dims = dims and all(_is_index(dim, len(operand.shape)) for dim in dims)
    _require(are_dims and list(dims) == sorted(set(dims)), "bad dims")
    _require(all(operand.shape[dim] != 1 for dim in dims), "it reduces a dim of size 1")
    has_identity = operand.dtype.register in REDUCTIONS[value.op].identities
    _require(has_identity and not operand.dtype.is_reduced, f"it cannot take {operand.dtype}")
    shape = tuple(1 if dim in dims else size for dim, size in enumerate(operand.shape))
    _check_result(value, shape, operand.dtype)


def _check_leaf(value: Value, operands: Operands) -> None:
    _exactly(0, operands, "operand")
    _exactly({"scalar": 2, "iota": 0}.get(value.op, 1), value.attr, "attribute")
    if value.op == "symbol":
        _check_result(value, (), INT64)
    elif value.op == "size":
        _check_result(value, (), value.dtype.register.dtype)
    elif value.op == "iota":
        _check_result(value, (product(value.shape),), INT64 if value.dtype.is_integer else FLOAT32)
    elif value.op == "scalar":
        _require(value.attr[1] in ("number", "tensor"), "it is neither a number nor a tensor")
        is_whole_register = any(value.dtype is register.dtype for register in REGISTER_TYPES)
        _require(is_whole_register, f"it cannot be {value.dtype}")
        _check_result(value, (), value.dtype)
    elif value.op == "constant":
        is_its_text = repr(value.number) == value.attr[0]
        _require(is_its_text, f"{value.attr[0]!r} is not the text of a {value.dtype}")
        if value.dtype.is_integer:
            limits = torch.iinfo(torch_dtype(value.dtype))
            _require(limits.min <= value.number <= limits.max, f"it is outside {value.dtype}")


def _check_cast(value: Value, operands: Operands) -> None:
    (operand,) = _exactly(1, operands, "operand")
    _check_result(value, operand.shape, value.dtype)


def _check_bitcast(value: Value, operands: Operands) -> None:
    _check_cast(value, operands)
    dtypes = value.dtype, operands[0].dtype
    _require(dtypes[0].size == dtypes[1].size and BOOL not in dtypes, "its dtypes do not match")


def _check_reshape(value: Value, operands: Operands) -> None:
    (operand,) = _exactly(1, operands, "operand")
    _require(product(value.shape) == product(operand.shape), "it changes the number of elements")
    _check_result(value, value.shape, operand.dtype)


def _check_expand(value: Value, operands: Operands) -> None:
    (operand,) = _exactly(1, operands, "operand")
    _check_result(value, broadcast_shape([operand.shape, value.shape]), operand.dtype)


def _check_permute(value: Value, operands: Operands) -> None:
    (operand,) = _exactly(1, operands, "operand")
    _require(sorted(value.attr) == list(range(len(operand.shape))), "bad dims")
    _check_result(value, tuple(operand.shape[dim] for dim in value.attr), operand.dtype)


def _check_slice(value: Value, operands: Operands) -> None:
    """Sizes that are not constant are checked for each call, by the bytecode's verifier."""
    (operand,) = _exactly(1, operands, "operand")
    dim, start, step = _exactly(3, value.attr, "attribute")
    _require(_is_index(dim, min(len(operand.shape), len(value.shape))) and step != 0, "bad dims")
    length = value.shape[dim]
    _check_window(operand.shape[dim], start, step, length)
    _check_result(value, replaced(operand.shape, dim, length), operand.dtype)


def _check_window(size: Size, start: Size, step: Size, length: Size) -> None:
    ends = start, start + (length - 1) * step
    if isinstance(size, int) and isinstance(length, int) and length:
        is_inside = all(0 <= end < size for end in ends if isinstance(end, int))
        _require(is_inside, "it is out of range")


def _check_place(value: Value, operands: Operands) -> None:
    base, source = _exactly(2, operands, "operand")
    rank = len(base.shape)
    numbers = _exactly(2 * rank, value.attr, "attribute")
    _require(len(source.shape) == rank and 0 not in numbers[rank:], "bad dims")
    for window in zip(base.shape, numbers[:rank], numbers[rank:], source.shape, strict=True):
        _check_window(*window)
    _check_result(source, source.shape, base.dtype)
    _check_result(value, base.shape, base.dtype)


def _check_cat(value: Value, operands: Operands) -> None:
    (dim,) = _exactly(1, value.attr, "attribute")
    _require(operands and all(_is_index(dim, len(part.shape)) for part in operands), "bad dims")
    length = sum(part.shape[dim] for part in operands)
    for part in operands:
        _check_result(value, replaced(part.shape, dim, length), part.dtype)


def _check_index(value: Value, whole: Value, index: Value) -> None:
    is_nested = value.op == "gather" and value.attr[1:] == ("nested",)
    dim, *_ = _exactly(1 + is_nested, value.attr, "attribute")
    _require(_is_index(dim, min(len(whole.shape), len(index.shape))), "bad dims")
    _require(index.dtype in (INT32, INT64), f"its index cannot be {index.dtype}")
    is_alike = index.shape == replaced(whole.shape, dim, index.shape[dim])
    _require(is_alike, "its index has other sizes than what it indexes")


def _check_gather(value: Value, operands: Operands) -> None:
    source, index = _exactly(2, operands, "operand")
    _check_index(value, source, index)
    _check_result(value, index.shape, source.dtype)


def _check_scatter(value: Value, operands: Operands) -> None:
    base, index, source = _exactly(3, operands, "operand")
    _check_index(value, base, index)
    _check_result(source, index.shape, base.dtype)
    _check_result(value, base.shape, base.dtype)


def _check_matmul(value: Value, operands: Operands) -> None:
    _require(len(operands) in (2, 3), "it takes two operands, or three")
    _require(all(operand.op == "tensor" for operand in operands), "an operand is not an argument")
    left, right, *_ = operands
    _require(min(len(left.shape), len(right.shape)) >= 2, "an operand is not a matrix")
    for operand in operands:
        _check_result(value, (*left.shape[:-1], right.shape[-1]), operand.dtype)


_CHECKS: dict[str, Callable[[Value, Operands], None]] = {
    **dict.fromkeys((*ARGUMENTS, "constant", "size", "iota"), _check_leaf),
    "cast": _check_cast,
    "bitcast": _check_bitcast,
    "place": _check_place,
    "reshape": _check_reshape,
    "expand": _check_expand,
    "permute": _check_permute,
    "slice": _check_slice,
    "cat": _check_cat,
    "gather": _check_gather,
    "scatter": _check_scatter,
    "matmul": _check_matmul,
}


def _check_output(program: Program, output: Output) -> None:
    _require(_is_index(output.value, len(program.values)), "no such value")
    value = program.values[output.value]
    _require(value.op != "symbol", "a symbol is not a tensor")
    _require(len(output.strides) == len(value.shape), "it needs a stride for each dim")
    _check_sizes(program, output.strides)
    if output.target is not None:
        _require(_is_argument(program, output.target, "tensor"), "its target is not a tensor")
