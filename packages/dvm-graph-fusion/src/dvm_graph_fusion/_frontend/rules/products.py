"""Matrix products: BLAS multiplies, and the machine does what follows."""

from typing import Any

from torch.fx import Node

from ..._ir.builder import Term
from ..._ir.dtypes import FLOAT16, FLOAT32
from ..._ir.errors import DeclinedError
from ..._ir.program import Value
from ..call import Call
from .operands import Takes
from .registry import Role, rule


@rule("mm.default", "bmm.default", role=Role.PRODUCT, takes=Takes.ONE_FLOAT)
def product(call: Call, left: Node, right: Node, *bias: Node) -> Term:
    if _is_outer_product(call, left):
        return call.get(left) * call.get(right)
    args = tuple(call.builder.tensor_argument(x).position for x in (left, right, *bias))
    return call.builder.add(Value("matmul", args, call.shape, call.dtype))


@rule("addmm.default", role=Role.PRODUCT, takes=Takes.ONE_FLOAT)
def addmm(call: Call, bias: Node, left: Node, right: Node, beta: Any = 1, alpha: Any = 1) -> Term:
    if isinstance(beta, Node) or isinstance(alpha, Node) or alpha == 0:
        raise DeclinedError("an alpha of zero, or a scale that is not constant")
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
    result = product(call, left, right).to(FLOAT32)
    result = result if alpha == 1 else result * alpha
    if beta == 0:
        return result
    return result + (call.get(bias) if beta == 1 else call.get(bias) * beta)


def _is_outer_product(call: Call, left: Node) -> bool:
    inner = call.builder.describe(left).check().shape[-1]
    return type(inner) is int and inner == 1
