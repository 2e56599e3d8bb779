"""Masked attention for a few queries, as when decoding: two products with a vector, and a softmax.

With a mask, the libraries' kernels work on tiles of many queries, and are given a copy of the keys
for each head that shares them. Without one they are faster than this.
"""

import math
from typing import Any

from torch.fx import Node

from ... import _compat
from ..._ir.builder import Term
from ..._ir.dtypes import FLOAT64
from ..._ir.errors import DeclinedError
from ..call import Call
from ..effects import is_view, op_name
from .operands import Takes
from .products import dot_products, transposed
from .reductions import safe_weights
from .registry import Role, rule

# A model may fold the heads that share their keys into the queries.
MOST_QUERIES = 8
# Of the keys, counted once for each head and query. Each further query reads them again.
MOST_FOR_ONE_QUERY, MOST_FOR_SEVERAL = 1 << 26, 1 << 22
# What eager puts in the place of False. The second is for cuDNN.
MASKED_SCORES = (-math.inf, -65504.0)
# Every library's kernel takes heads whose width is a multiple of the first, up to the second.
HEAD_ALIGNMENT, WIDEST_HEAD = 8, 256


_WITH_BIAS = tuple(
    f"aten._scaled_dot_product_{name}_attention.default" for name in ("cudnn", "efficient")
)
_FOR_CPU = "aten._scaled_dot_product_flash_attention_for_cpu.default"


@rule(*_WITH_BIAS, role=Role.PRODUCT, takes=Takes.ONE_FLOAT, looks_back=True)
def with_bias(
    call: Call,
    query: Node,
    key: Node,
    value: Node,
    attn_bias: Node | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: float | None = None,
) -> list[Term | None]:
    return attention(call, query, key, value, dropout_p, is_causal, attn_bias, scale)


@rule(_FOR_CPU, role=Role.PRODUCT, takes=Takes.ONE_FLOAT, looks_back=True)
def attention(
    call: Call,
    query: Node,
    key: Node,
    value: Node,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Node | None = None,
    scale: float | None = None,
) -> list[Term | None]:
    _check(call, query, key, dropout_p, is_causal, scale)
    if attn_mask is None or not _is_from_bools(attn_mask):
        raise DeclinedError("attention without a mask of bools")
    queries, keys, values = (call.held(x).to(call.dtype) for x in (query, key, value))
    batch, heads, _, width = queries.shape
    keys, values = _for_each_head(keys, heads), _for_each_head(values, heads)
    if (keys.shape[0], keys.shape[3]) != (batch, width) or values.shape != keys.shape:
        raise DeclinedError("keys and values of other shapes than the query's")
    assert isinstance(width, int)
    scores = dot_products(queries, keys) * (1 / math.sqrt(width) if scale is None else scale)
    scores = scores + call.rounded(attn_mask).expand(scores.shape)
    result = dot_products(safe_weights(scores, -1), transposed(values)).to(call.dtype)
    return [result, *[None] * (len(call.results) - 1)]


def _check(call: Call, query: Node, key: Node, dropout: Any, is_causal: bool, scale: Any) -> None:
    if not call.target.attends_by_sums or call.dtype is FLOAT64:
        raise DeclinedError("attention at which PyTorch's kernel is faster")
    queries, keys = call.builder.describe(query).check(), call.builder.describe(key).check()
    if len(queries.shape) != 4 or not _compat.statically_true(queries.shape[2] <= MOST_QUERIES):
        raise DeclinedError(f"attention for more than {MOST_QUERIES} queries")
    if any(call.results[1:]):
        raise DeclinedError("attention whose backward is needed")
    if dropout != 0 or is_causal or isinstance(scale, Node):
        raise DeclinedError("attention that is causal, has dropout, or a scale that varies")
    width = queries.shape[3]
    is_usual = type(width) is int and width % HEAD_ALIGNMENT == 0 and width <= WIDEST_HEAD
    if not is_usual or len(keys.shape) != 4:
        raise DeclinedError("attention with heads of an unusual width")
    work = queries.elements * _compat.size_hint(keys.shape[2])
    is_single = _compat.statically_true(queries.shape[2] == 1)
    if work > (MOST_FOR_ONE_QUERY if is_single else MOST_FOR_SEVERAL):
        raise DeclinedError("attention at which PyTorch's kernel is faster")


def _is_from_bools(mask: Node) -> bool:
    """For other masks the kernels differ from the formula, as on a row of the least float."""
    while is_view(mask) or (
        op_name(mask) == "aten.constant_pad_nd.default" and not any(mask.args[2:])
    ):
        mask = mask.all_input_nodes[0]
    if op_name(mask) != "aten.where.self":
        return False
    choices: Any = mask.args[1:]
    return all(
        op_name(choice) == "aten.scalar_tensor.default" and choice.args[0] in (0, *MASKED_SCORES)
        for choice in choices
    )


def _for_each_head(shared: Term, heads: Any) -> Term:
    batch, groups, *matrix = shared.shape
    if groups == heads:
        return shared
    if type(groups) is not int or type(heads) is not int or heads % groups:
        raise DeclinedError("heads that cannot be proved to share their keys evenly")
    repeated = shared.reshape((batch, groups, 1, *matrix))
    return repeated.expand((batch, groups, heads // groups, *matrix)).reshape(
        (batch, heads, *matrix)
    )
