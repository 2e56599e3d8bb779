"""Matrix products: BLAS multiplies, and the machine does what follows.

A product with a vector only reads its matrix once, so the machine does that too, as a sum.
"""

import math
from typing import Any

import torch
from torch.fx import Node

from ... import _compat
from ..._ir.builder import Term
from ..._ir.dtypes import FLOAT16, FLOAT32
from ..._ir.errors import DeclinedError
from ..._ir.program import Value
from ..call import Call
from ..description import Description
from ..effects import op_name
from .operands import RefusedError, Takes
from .registry import RULES, Role, rule

# Each row reads the matrix again, which beyond these costs more than to widen it once.
FEW_ROWS = 4
MOST_DEQUANTIZING_STEPS = 12


@rule("mm.default", "bmm.default", role=Role.PRODUCT, takes=Takes.ONE_FLOAT, looks_back=True)
def product(call: Call, left: Node, right: Node, *bias: Node) -> Term:
    if _is_outer_product(call, left):
        return call.get(left) * call.get(right)
    if _is_summed(call, left, right):
        return _summed(call, left, right).to(call.dtype)
    call.builder.has_fast_product |= _is_faster(call, left)
    args = tuple(call.builder.tensor_argument(x).position for x in (left, right, *bias))
    return call.builder.add(Value("matmul", args, call.shape, call.dtype))


@rule("addmm.default", role=Role.PRODUCT, takes=Takes.ONE_FLOAT, looks_back=True)
def addmm(call: Call, bias: Node, left: Node, right: Node, beta: Any = 1, alpha: Any = 1) -> Term:
    if isinstance(beta, Node) or isinstance(alpha, Node) or alpha == 0:
        raise DeclinedError("an alpha of zero, or a scale that is not constant")
    if _is_summed(call, left, right):
        return _scaled(call, _summed(call, left, right), bias, beta, alpha).to(call.dtype)
    if (alpha, beta) == (1, 1) and _is_faster(call, left) and _is_row(call, bias):
        return product(call, left, right, bias)
    if call.dtype.is_reduced and not _is_outer_product(call, left):
        # BLAS scales and adds before it rounds to 16 bits.
        in_kernel = call.target.multiplies_in_kernels
        takes_bias = not in_kernel or len(call.builder.describe(bias).shape) == 1
        if (alpha, beta) == (1, 1) and takes_bias:
            return product(call, left, right, bias)
        if not in_kernel:
            raise DeclinedError("a scaled 16-bit product would be rounded twice")
        if call.dtype is FLOAT16 and abs(alpha) < 1:
            raise DeclinedError("the product could overflow float16 before it is scaled")
    return _scaled(call, product(call, left, right).to(call.dtype.computed_in), bias, beta, alpha)


def _scaled(call: Call, result: Term, bias: Node, beta: float, alpha: float) -> Term:
    result = result if alpha == 1 else result * alpha
    if beta == 0:
        return result
    return result + (call.get(bias) if beta == 1 else call.get(bias) * beta)


@rule("_weight_int8pack_mm.default", role=Role.PRODUCT)
def int8_product(call: Call, x: Node, weight: Node, scales: Node) -> Term:
    rows, matrix, factors = (call.builder.describe(n).check() for n in (x, weight, scales))
    if not (call.target.dequantizes_in_loads and _is_few(rows.shape[0])):
        raise DeclinedError(f"more than {FEW_ROWS} rows")
    is_usual = all(one.is_contiguous for one in (rows, matrix, factors))
    is_usual &= matrix.torch_dtype == torch.int8 and factors.shape == matrix.shape[:1]
    if not is_usual or rows.dtype is not factors.dtype or call.dtype.computed_in is not FLOAT32:
        raise RefusedError("operands of an unusual layout or dtype")
    call.builder.stored_first.append(x)
    return dot_products(call.rounded(x), call.get(weight)) * call.rounded(scales)


def _is_faster(call: Call, left: Node) -> bool:
    """In the example that is being compiled. The target decides again at each call."""
    *batch, rows, depth = map(_compat.size_hint, call.builder.describe(left).shape)
    sizes = (math.prod(batch), rows, depth, _compat.size_hint(call.result.shape[-1]))
    return call.target.multiplies_faster(call.result.torch_dtype, sizes)


def _is_row(call: Call, bias: Node) -> bool:
    return call.builder.shape(call.builder.describe(bias).shape) == call.shape[1:]


def _is_summed(call: Call, left: Node, right: Node) -> bool:
    target, (rows, columns) = call.target, call.result.shape[-2:]
    if _is_outer_product(call, left):
        return False
    if target.dequantizes_in_loads and _is_few(rows) and _is_dequantized(call, right):
        return True
    if _is_one(rows) and call.result.torch_dtype in target.row_sum_dtypes:
        return target.sums_vector_products or _is_one(call.builder.describe(right).strides[-2])
    return target.sums_vector_products and (_is_one(rows) or _is_one(columns))


def _is_dequantized(call: Call, matrix: Node) -> bool:
    """Whether a few steps that only this product needs make it from bytes."""
    for _ in range(MOST_DEQUANTIZING_STEPS):
        steps = RULES.get(op_name(matrix))
        if steps is None or steps.role not in (Role.WORK, Role.VIEW) or len(matrix.users) > 1:
            return False
        tensors = [
            n for n in matrix.all_input_nodes if type(call.builder.describe(n)) is Description
        ]
        if not tensors:
            return False
        matrix = max(tensors, key=lambda node: call.builder.describe(node).elements)
        if call.builder.describe(matrix).torch_dtype in (torch.int8, torch.uint8):
            return True
    return False


def _summed(call: Call, left: Node, right: Node) -> Term:
    # Every row reads the vector. A region that ends there is also the same in each layer.
    call.builder.stored_first.append(left if _is_few(call.result.shape[-2]) else right)
    rows, columns = (call.held(operand).to(call.dtype) for operand in (left, right))
    return dot_products(rows, transposed(columns))


def dot_products(first: Term, second: Term) -> Term:
    """Of each row of one with each row of the other, not yet rounded."""
    first = first.reshape((*first.shape[:-1], 1, first.shape[-1]))
    second = second.reshape((*second.shape[:-2], 1, *second.shape[-2:]))
    terms = first.to(first.dtype.computed_in) * second.to(second.dtype.computed_in)
    return terms.reduce("sum", [len(terms.shape) - 1]).reshape(terms.shape[:-1])


def transposed(matrices: Term) -> Term:
    *batch, rows, columns = range(len(matrices.shape))
    return matrices.permute([*batch, columns, rows])


def _is_outer_product(call: Call, left: Node) -> bool:
    return _is_one(call.builder.describe(left).check().shape[-1])


def _is_few(size: Any) -> bool:
    return type(size) is int and size <= FEW_ROWS


def _is_one(size: Any) -> bool:
    return type(size) is int and size == 1
