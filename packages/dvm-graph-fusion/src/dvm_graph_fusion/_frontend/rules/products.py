"""Matrix products: BLAS multiplies, and the machine does what follows."""

from typing import Any

from torch.fx import Node

from ..._ir.ops import FLOATS, HALVES
from ..._ir.program import Value
from ..builder import Term
from ..call import Call
from ..description import DeclinedError
from .registry import Role, rule


@rule("mm.default", "bmm.default", role=Role.PRODUCT)
def product(call: Call, left: Node, right: Node, *bias: Node) -> Term:
    if call.dtype not in FLOATS or {call.dtype_of(x) for x in (left, right, *bias)} != {call.dtype}:
        raise DeclinedError("a product that is not in one float dtype")
    if _is_outer_product(call, left):
        return call.get(left) * call.get(right)
    args = tuple(call.builder.tensor_argument(x).position for x in (left, right, *bias))
    return call.builder.add(Value("matmul", args, call.shape, call.dtype))


@rule("addmm.default", role=Role.PRODUCT)
def addmm(call: Call, bias: Node, left: Node, right: Node, beta: Any = 1, alpha: Any = 1) -> Term:
    if isinstance(beta, Node) or isinstance(alpha, Node) or alpha == 0:
        raise DeclinedError("an alpha of zero, or a scale that is not constant")
    if call.dtype in HALVES and not _is_outer_product(call, left):
        # BLAS scales and adds before it rounds to 16 bits. Ascend's takes only a row as the bias.
        on_ascend = call.builder.device.type == "npu"
        takes_bias = not on_ascend or len(call.builder.describe(bias).shape) == 1
        if (alpha, beta) == (1, 1) and takes_bias:
            return product(call, left, right, bias)
        if not on_ascend:
            raise DeclinedError("a scaled 16-bit product would be rounded twice")
        if call.dtype == "float16" and abs(alpha) < 1:
            raise DeclinedError("the product could overflow float16 before it is scaled")
    result = product(call, left, right).to("float32")
    result = result if alpha == 1 else result * alpha
    if beta == 0:
        return result
    return result + (call.get(bias) if beta == 1 else call.get(bias) * beta)


def _is_outer_product(call: Call, left: Node) -> bool:
    inner = call.builder.describe(left).check().shape[-1]
    return type(inner) is int and inner == 1
