"""Ascend's support rules. The builder checks almost nothing, and crashes on what it cannot do."""

from collections.abc import Sequence

from torch.fx import Node

from .._frontend.builder import Builder
from .._frontend.description import DeclinedError
from .._frontend.rules import Role
from .._ir.ops import HALVES, ITEM_SIZES, OPS
from .._ir.program import Value
from .._ir.sizes import Shape, Size, contiguous_strides
from . import toolkit
from .ops import COMPOSED, NATIVE

MAX_RANK = 8
MAX_STORED_ROW = 65280
"""Before the Ascend 950, of a matrix product's operand."""

_NUMBERS = ("symbol", "scalar", "constant", "size")
_SHAPE_OPS = ("reshape", "expand")
_ANY_DTYPE = ("tensor", "cast", *_SHAPE_OPS)


def check_node(node: Node, role: Role, builder: Builder) -> None:
    """Raises ``DeclinedError`` unless Ascend can run ``node``, which ``builder`` holds alone."""
    values, is_950 = builder.values, toolkit.load().is_950
    if role == Role.VIEW and any(value.op in ("permute", "slice") for value in values):
        raise DeclinedError("a view that Ascend kernels take as a strided argument")
    check_values(values, is_950)
    # A constant has no tensor to check, and becomes one if it is needed as such.
    if role == Role.CONSTANT and is_950 and builder.describe(node).dtype == "int64":
        raise DeclinedError("int64 on an Ascend 950")
    for operand in (values[a] for value in values if value.op == "matmul" for a in value.args[:2]):
        strides = builder.shape(builder.describe(builder.arguments[operand.attr[0]]).strides)
        stored_row = operand.shape[-2 if is_transposed(operand.shape, strides) else -1]
        _check_stored_row([stored_row], is_950)


def check_values(values: Sequence[Value], is_950: bool) -> None:
    numbers = host_numbers(values)
    for position, value in enumerate(values):
        if len(value.shape) > MAX_RANK:
            raise DeclinedError(f"more than {MAX_RANK} dims")
        if 0 in value.shape:
            raise DeclinedError("an empty tensor")
        if value.op == "matmul" and any(
            values[before_reshapes(values, arg)].op != "tensor" for arg in value.args
        ):
            raise DeclinedError("a product of values that are not arguments")
        if position not in numbers:
            _check_value(value, [values[arg] for arg in value.args], is_950)


def host_numbers(values: Sequence[Value]) -> set[int]:
    """The values that are one number throughout, which the host works out."""
    numbers: set[int] = set()
    for position, value in enumerate(values):
        is_pointwise = value.op in OPS or value.op == "cast" or value.op in _SHAPE_OPS
        if value.op in _NUMBERS or (is_pointwise and numbers.issuperset(value.args)):
            numbers.add(position)
    return numbers


def before_reshapes(values: Sequence[Value], position: int) -> int:
    while values[position].op == "reshape":
        position = values[position].args[0]
    return position


def is_contiguous(shape: Shape, strides: Shape) -> bool:
    return same_layout(shape, strides, contiguous_strides(shape))


def same_layout(shape: Shape, strides: Shape, others: Shape) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, others, strict=True))


def is_transposed(shape: Shape, strides: Shape) -> bool:
    """Whether swapping the last two dims, and nothing less, makes a tensor contiguous."""
    swapped = [(*sizes[:-2], sizes[-1], sizes[-2]) for sizes in (shape, strides)]
    return is_contiguous(*swapped) and not is_contiguous(shape, strides)


def fits_stored_row(length: Size, is_950: bool) -> bool:
    return is_950 or (isinstance(length, int) and length <= MAX_STORED_ROW)


def _check_stored_row(choices: Sequence[Size], is_950: bool) -> None:
    if not any(fits_stored_row(length, is_950) for length in choices):
        raise DeclinedError(f"a matrix whose stored rows are dynamic or over {MAX_STORED_ROW} long")


def _check_value(value: Value, operands: Sequence[Value], is_950: bool) -> None:
    for dtype in {value.dtype, *(operand.dtype for operand in operands)}:
        if dtype not in ITEM_SIZES:
            raise DeclinedError(f"dtype {dtype}")
        if dtype == "int64" and is_950:
            raise DeclinedError("int64 on an Ascend 950")
    if value.op == "matmul":
        _check_product(value, operands, is_950)
    elif value.op not in _ANY_DTYPE:
        op = NATIVE.get(value.op) or COMPOSED.get(value.op)
        if op is None:
            raise DeclinedError(f"Ascend's DVM has no {value.op}")
        dtypes = [operand.dtype for operand in operands]
        if value.op == "where" and dtypes.pop(0) != "bool":
            raise DeclinedError("a condition that is not bool")
        if len(set(dtypes)) > 1 or dtypes[0] not in op.dtypes:
            listed = " and ".join(sorted(set(dtypes)))
            raise DeclinedError(f"Ascend's DVM has no {value.op} in {listed}")


def _check_product(value: Value, operands: Sequence[Value], is_950: bool) -> None:
    left, right, *bias = operands
    if value.dtype not in HALVES or any(operand.dtype != value.dtype for operand in operands):
        raise DeclinedError("Ascend's DVM multiplies only float16 and bfloat16 matrices")
    if min(len(left.shape), len(right.shape)) < 2 or left.shape[-1] != right.shape[-2]:
        raise DeclinedError("matrices whose sizes cannot be proved to match")
    if bias and bias[0].shape != value.shape[-1:]:
        raise DeclinedError("a bias that is not one value for each column")
    for matrix in (left, right):
        _check_stored_row(matrix.shape[-2:], is_950)
