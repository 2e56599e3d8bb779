"""Ascend's support rules. The builder checks almost nothing, and crashes on what it cannot do."""

from collections.abc import Sequence

from ..._ir.dtypes import BFLOAT16, BOOL, FLOAT16, INT64, DType
from ..._ir.errors import DeclinedError
from ..._ir.ops import OPS
from ..._ir.program import Value
from ..._ir.sizes import Shape, Size, contiguous_strides
from ..target import Candidate
from .ops import COMPOSED, DTYPES, NATIVE

MAX_RANK = 8
MAX_STORED_ROW = 65280
"""Before the Ascend 950, of a matrix product's operand."""

_NUMBERS = ("symbol", "scalar", "constant", "size")
_SHAPE_OPS = ("reshape", "expand")
_ANY_DTYPE = ("tensor", "cast", *_SHAPE_OPS)


def check_candidate(candidate: Candidate, is_950: bool) -> None:
    values = candidate.values
    if any(value.op in ("permute", "slice") for value in values):
        raise DeclinedError("a view that Ascend kernels take as a strided argument")
    check_values(values, is_950)
    # A constant has no tensor to check, and becomes one if it is needed as such.
    for dtype in candidate.result_dtypes:
        _check_dtype(dtype, is_950)
    for position, strides in candidate.product_strides.items():
        shape = values[position].shape
        _check_stored_row([shape[-2 if is_transposed(shape, strides) else -1]], is_950)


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


def _check_dtype(dtype: DType, is_950: bool) -> None:
    if dtype not in DTYPES:
        raise DeclinedError(f"Ascend's DVM has no {dtype}")
    if dtype is INT64 and is_950:
        raise DeclinedError("int64 on an Ascend 950")


def _check_value(value: Value, operands: Sequence[Value], is_950: bool) -> None:
    for each in (value, *operands):
        _check_dtype(each.dtype, is_950)
    if value.op == "matmul":
        _check_product(value, operands, is_950)
    elif value.op not in _ANY_DTYPE:
        op = NATIVE.get(value.op) or COMPOSED.get(value.op)
        if op is None:
            raise DeclinedError(f"Ascend's DVM has no {value.op}")
        dtypes = [operand.dtype for operand in operands]
        if value.op == "where" and dtypes.pop(0) is not BOOL:
            raise DeclinedError("a condition that is not bool")
        if len(set(dtypes)) > 1 or dtypes[0] not in op.dtypes:
            listed = " and ".join(sorted(set(map(str, dtypes))))
            raise DeclinedError(f"Ascend's DVM has no {value.op} in {listed}")


def _check_product(value: Value, operands: Sequence[Value], is_950: bool) -> None:
    left, right, *bias = operands
    if {each.dtype for each in (value, *operands)} not in ({FLOAT16}, {BFLOAT16}):
        raise DeclinedError("Ascend's DVM multiplies only float16 and bfloat16 matrices")
    if min(len(left.shape), len(right.shape)) < 2 or left.shape[-1] != right.shape[-2]:
        raise DeclinedError("matrices whose sizes cannot be proved to match")
    if bias and bias[0].shape != value.shape[-1:]:
        raise DeclinedError("a bias that is not one value for each column")
    for matrix in (left, right):
        _check_stored_row(matrix.shape[-2:], is_950)
