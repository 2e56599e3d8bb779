"""Matrix products: BLAS multiplies, and the machine does what follows.

A product with a vector only reads its matrix once, so the machine does that too, as a sum.
"""

from typing import Any

from torch.fx import Node

from ..._ir.builder import Term
from ..._ir.dtypes import FLOAT16
from ..._ir.errors import DeclinedError
from ..._ir.program import Value
from ..call import Call
from .operands import Takes
from .registry import Role, rule


@rule("mm.default", "bmm.default", role=Role.PRODUCT, takes=Takes.ONE_FLOAT)
def product(call: Call, left: Node, right: Node, *bias: Node) -> Term:
    if _is_outer_product(call, left):
        return call.get(left) * call.get(right)
    if _is_summed(call, left):
        return _summed(call, left, right).to(call.dtype)
    args = tuple(call.builder.tensor_argument(x).position for x in (left, right, *bias))
    return call.builder.add(Value("matmul", args, call.shape, call.dtype))


@rule("addmm.default", role=Role.PRODUCT, takes=Takes.ONE_FLOAT)
def addmm(call: Call, bias: Node, left: Node, right: Node, beta: Any = 1, alpha: Any = 1) -> Term:
    if isinstance(beta, Node) or isinstance(alpha, Node) or alpha == 0:
        raise DeclinedError("an alpha of zero, or a scale that is not constant")
    if _is_summed(call, left):
        return _scaled(call, _summed(call, left, right), bias, beta, alpha).to(call.dtype)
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


def _is_summed(call: Call, left: Node) -> bool:
    has_vector = any(map(_is_one, call.result.shape[-2:]))
    return has_vector and call.target.sums_vector_products and not _is_outer_product(call, left)


def _summed(call: Call, left: Node, right: Node) -> Term:
    # Every row reads the vector. A region that ends there is also the same in each layer.
    call.builder.stored_first.append(left if _is_one(call.result.shape[-2]) else right)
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


def _is_one(size: Any) -> bool:
    return type(size) is int and size == 1
