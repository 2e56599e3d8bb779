"""Views, copies and concatenation: ops that only move values."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from ... import _compat
from ..._ir.builder import Term
from ..._ir.errors import DeclinedError
from ..._ir.sizes import Size, product, replaced
from ..call import Call, dims_of
from .operands import RefusedError
from .places import position_within
from .registry import Role, rule

# The parts of a longer cat are computed by regions of their own, which keeps each region small.
MAX_COMPUTED_PARTS = 16
# A kernel's, after merging.
MAX_LOOPS = 7


@rule(
    *("view.default", "_unsafe_view.default", "reshape.default", "alias.default", "detach.default"),
    *("unsqueeze.default", "squeeze.default", "squeeze.dim", "squeeze.dims"),
    role=Role.VIEW,
)
@rule(
    *("view_copy.default", "alias_copy.default", "unsqueeze_copy.default"),
    *("squeeze_copy.default", "squeeze_copy.dim", "squeeze_copy.dims"),
    moves=True,
)
def reshape(call: Call, x: Node, *arguments: Any) -> Term:
    return call.held(x).reshape(call.shape)


@rule("expand.default", role=Role.VIEW)
@rule("expand_copy.default", moves=True)
def expand(call: Call, x: Node, size: Any, implicit: bool = False) -> Term:
    return call.held(x).expand(call.shape)


@rule("permute.default", role=Role.VIEW)
@rule("permute_copy.default", moves=True)
def permute(call: Call, x: Node, dims: Sequence[int]) -> Term:
    return call.held(x).permute([_dim(call.held(x), dim) for dim in dims])


@rule("transpose.int", "t.default", role=Role.VIEW)
@rule("transpose_copy.int", "t_copy.default", moves=True)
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


@rule(
    *("split.Tensor", "split_with_sizes.default"),
    *("unsafe_split.Tensor", "unsafe_split_with_sizes.default"),
    role=Role.VIEW,
)
@rule("split_copy.Tensor", "split_with_sizes_copy.default", moves=True)
def split(call: Call, x: Node, sizes: Any, dim: int = 0) -> list[Term]:
    term, parts = call.held(x), []
    dim = _dim(term, dim)
    start: Size = 0
    for result in call.builder.describe(call.node):
        parts.append(term.narrow(dim, start, call.builder.size(result.shape[dim])))
        start = start + parts[-1].shape[dim]
    return parts


@rule("unbind.int", role=Role.VIEW)
@rule("unbind_copy.int", moves=True)
def unbind(call: Call, x: Node, dim: int = 0) -> list[Term]:
    return [select(call, x, dim, index) for index in range(len(call.results))]


@rule("clone.default", moves=True)
def clone(call: Call, x: Node, memory_format: Any = None) -> Term:
    return call.held(x)


@rule("cat.default", moves=True)
def cat(call: Call, tensors: Sequence[Node], dim: int = 0) -> Term:
    parts = _parts(call, tensors)
    return call.builder.cat(parts, _dim(parts[0], dim))


@rule("stack.default", moves=True)
def stack(call: Call, tensors: Sequence[Node], dim: int = 0) -> Term:
    dim %= len(call.shape)
    shape = replaced(call.shape, dim, 1)
    return call.builder.cat([part.reshape(shape) for part in _parts(call, tensors)], dim)


@rule("flip.default", "prims.rev.default")
def flip(call: Call, x: Node, dims: Sequence[int]) -> Term:
    term = call.held(x)
    for dim in dims_of(term, dims) if dims else ():
        term = term.flip(dim)
    return term


@rule("roll.default")
def roll(call: Call, x: Node, shifts: Sequence[Any], dims: Sequence[int] = ()) -> Term:
    term, lengths = call.held(x), call.builder.describe(x).shape
    if not dims or not lengths:
        term, lengths, dims = term.reshape((product(term.shape),)), (math.prod(lengths),), (0,)
    if len(shifts) != len(dims) or not all(type(shift) is int for shift in shifts):
        raise DeclinedError("a shift that is not one constant for each dim")
    totals: Counter[int] = Counter()
    for dim, shift in zip(dims, shifts, strict=True):
        totals[_dim(term, dim)] += shift
    for dim, shift in totals.items():
        length = lengths[dim]
        if type(length) is int:
            shift %= length
        elif not _compat.statically_true(abs(shift) < length):
            raise DeclinedError("a shift that may be longer than its dim")
        first = position_within(call, -shift, length)
        parts = [term.narrow(dim, first, term.shape[dim] - first), term.narrow(dim, 0, first)]
        term = call.builder.cat(parts, dim)
    return term


@rule("repeat.default", moves=True)
def repeat(call: Call, x: Node, repeats: Sequence[Any]) -> Term:
    term, counts = call.held(x), call.builder.shape(repeats)
    lengths = (1,) * (len(counts) - len(term.shape)) + term.shape
    pairs = list(zip(counts, lengths, strict=True))
    tiled = [size for pair in pairs for size in pair]
    if sum(size != 1 for size in tiled) > MAX_LOOPS:
        raise DeclinedError("a repeat along too many dims")
    return term.reshape([size for length in lengths for size in (1, length)]).expand(tiled)


@rule("pixel_shuffle.default")
def pixel_shuffle(call: Call, x: Node, factor: int) -> Term:
    *_, height, width = call.held(x).shape
    planes = product(call.shape[:-2])
    return call.held(x).reshape((planes, factor, factor, height, width)).permute((0, 3, 1, 4, 2))


@rule("pixel_unshuffle.default")
def pixel_unshuffle(call: Call, x: Node, factor: int) -> Term:
    *_, height, width = call.shape
    planes = product(call.held(x).shape[:-2])
    return call.held(x).reshape((planes, height, factor, width, factor)).permute((0, 2, 4, 1, 3))


def _parts(call: Call, tensors: Sequence[Node]) -> list[Term]:
    dtypes = set(map(call.dtype_of, tensors))
    if len(dtypes) > 1 and not all(dtype.has_arithmetic for dtype in dtypes):
        raise RefusedError("a float8 beside another dtype")
    tensors = [x for x in tensors if not call.builder.describe(x).is_empty]
    if len(tensors) > MAX_COMPUTED_PARTS:
        call.builder.stored_first += tensors
    return [call.get(x) for x in tensors]


def _dim(term: Term, dim: Any) -> int:
    if not isinstance(dim, int):
        raise DeclinedError("a dim that is not a constant")
    return dim % max(len(term.shape), 1)
