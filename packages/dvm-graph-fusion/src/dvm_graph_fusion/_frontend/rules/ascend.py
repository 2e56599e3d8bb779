"""Ops that only graphs of torch_npu's tensors hold."""

from typing import Any

from torch.fx import Node

from ..._ir.builder import Term
from ..._ir.dtypes import DType
from ..._ir.errors import DeclinedError
from ..call import Call
from .operands import Takes
from .pointwise import cast
from .products import product
from .registry import Role, rule

# torch_npu names a dtype by torch's number for it, which lets it add dtypes of its own.
_DTYPE_NUMBERS = {3: "int32", 4: "int64", 5: "float16", 6: "float32", 11: "bool", 15: "bfloat16"}


def _check_plain(named: Any, actual: DType) -> None:
    name = str(_DTYPE_NUMBERS.get(named, named)).removeprefix("torch.")
    if named is not None and name != actual.name:
        raise DeclinedError("a cast that reads or writes its bits as another dtype")


@rule("npu.npu_dtype_cast.default", "npu._npu_dtype_cast.default")
def npu_dtype_cast(call: Call, x: Node, dtype: Any, input_dtype: Any = None) -> Term:
    _check_plain(input_dtype, call.dtype_of(x))
    return cast(call, x)


@rule("npu.npu_dtype_cast_backward.default", "npu._npu_dtype_cast_backward.default")
def npu_dtype_cast_backward(
    call: Call, grad: Node, dtype: Any, grad_dtype: Any = None, input_dtype: Any = None
) -> Term:
    _check_plain(input_dtype, call.dtype)
    return npu_dtype_cast(call, grad, dtype, grad_dtype)


@rule("matmul.default", role=Role.PRODUCT, takes=Takes.ONE_FLOAT)
def matmul(call: Call, left: Node, right: Node) -> Term:
    if not call.target.eager.has_matmul:
        raise DeclinedError("no rule for this op")
    first, second = (call.builder.shape(call.builder.describe(x).shape) for x in (left, right))
    if min(len(first), len(second)) < 2 or second[:-2] not in ((), first[:-2]):
        raise DeclinedError("a product with a vector, or with batch dims that broadcast")
    return product(call, left, right)
