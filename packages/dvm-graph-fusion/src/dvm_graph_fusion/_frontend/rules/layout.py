"""Views, copies and concatenation: ops that only move values."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from ..._ir.builder import Term
from ..._ir.errors import DeclinedError
from ..._ir.sizes import Size, replaced
from ..call import Call
from .places import position_within
from .registry import Role, rule

MAX_CAT_PARTS = 16


@rule(
    *("view.default", "_unsafe_view.default", "reshape.default", "alias.default", "detach.default"),
    *("unsqueeze.default", "squeeze.default", "squeeze.dim", "squeeze.dims"),
    role=Role.VIEW,
)
def reshape(call: Call, x: Node, *arguments: Any) -> Term:
    return call.held(x).reshape(call.shape)


@rule("expand.default", role=Role.VIEW)
def expand(call: Call, x: Node, size: Any, implicit: bool = False) -> Term:
    return call.held(x).expand(call.shape)


@rule("permute.default", role=Role.VIEW)
def permute(call: Call, x: Node, dims: Sequence[int]) -> Term:
    return call.held(x).permute([_dim(call.held(x), dim) for dim in dims])


@rule("transpose.int", "t.default", role=Role.VIEW)
def transpose(call: Call, x: Node, dim0: int = 0, dim1: int = -1) -> Term:
    term = call.held(x)
    first, second = _dim(term, dim0), _dim(term, dim1)
    swapped = {first: second, second: first}
    return term.permute([swapped.get(dim, dim) for dim in range(len(term.shape))])


@rule("slice.Tensor", role=Role.VIEW)
def slice_(
    call: Call, x: Node, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Term:
    term = call.held(x)
    dim = _dim(term, dim)
    first = position_within(call, start or 0, call.builder.describe(x).shape[dim])
    return term.narrow(dim, first, call.shape[dim], call.builder.size(step))


@rule("select.int", role=Role.VIEW)
def select(call: Call, x: Node, dim: int, index: Any) -> Term:
    term = call.held(x)
    dim = _dim(term, dim)
    first = position_within(call, index, call.builder.describe(x).shape[dim])
    return term.narrow(dim, first, 1).reshape(call.shape)


@rule("split.Tensor", "split_with_sizes.default", role=Role.VIEW)
def split(call: Call, x: Node, sizes: Any, dim: int = 0) -> list[Term]:
    term, parts = call.held(x), []
    dim = _dim(term, dim)
    start: Size = 0
    for result in filter(None, call.results):
        parts.append(term.narrow(dim, start, call.builder.size(result.shape[dim])))
        start = start + parts[-1].shape[dim]
    return parts


@rule("unbind.int", role=Role.VIEW)
def unbind(call: Call, x: Node, dim: int = 0) -> list[Term]:
    return [select(call, x, dim, index) for index in range(len(call.results))]


@rule("clone.default")
def clone(call: Call, x: Node, memory_format: Any = None) -> Term:
    return call.held(x)


@rule("cat.default")
def cat(call: Call, tensors: Sequence[Node], dim: int = 0) -> Term:
    parts = _parts(call, [x for x in tensors if not call.builder.describe(x).is_empty])
    return call.builder.cat(parts, _dim(parts[0], dim))


@rule("stack.default")
def stack(call: Call, tensors: Sequence[Node], dim: int = 0) -> Term:
    dim %= len(call.shape)
    shape = replaced(call.shape, dim, 1)
    return call.builder.cat([part.reshape(shape) for part in _parts(call, tensors)], dim)


@rule("constant_pad_nd.default")
def pad(call: Call, x: Node, pad: Sequence[Any], value: Any = 0) -> Term:
    if not all(isinstance(width, int) and width >= 0 for width in pad):
        raise DeclinedError("padding that is negative or not constant")
    term, filler = call.get(x), call.rounded(value)
    for pair in range(len(pad) // 2):
        dim = len(term.shape) - 1 - pair
        widths = pad[2 * pair : 2 * pair + 2]
        before, after = (filler.expand(replaced(term.shape, dim, width)) for width in widths)
        term = call.builder.cat([before, term, after], dim)
    return term


def _parts(call: Call, tensors: Sequence[Node]) -> list[Term]:
    if len(tensors) > MAX_CAT_PARTS:
        raise DeclinedError(f"more than {MAX_CAT_PARTS} parts")
    return [call.get(x) for x in tensors]


def _dim(term: Term, dim: Any) -> int:
    if not isinstance(dim, int):
        raise DeclinedError("a dim that is not a constant")
    return dim % max(len(term.shape), 1)
