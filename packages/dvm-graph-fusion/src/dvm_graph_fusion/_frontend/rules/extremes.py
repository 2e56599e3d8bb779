"""Reductions that find a largest or a least element."""

import functools
from typing import Any

from torch.fx import Node

from ..._ir.builder import Term
from ..._ir.dtypes import BOOL, INT64
from ..._ir.sizes import product
from ..call import Call, dims_of
from .one_hot import quick_positions
from .operands import Takes
from .registry import rule


def _extremum(op: str, call: Call, x: Node, dim: Any = None, keepdim: bool = False) -> Term:
    term = call.get(x, exact=call.dtype is BOOL)
    return term.reduce(op, dims_of(term, dim))


@rule("aminmax.default")
def aminmax(call: Call, x: Node, dim: Any = None, keepdim: bool = False) -> tuple[Term, Term]:
    return _extremum("amin", call, x, dim), _extremum("amax", call, x, dim)


def _with_index(
    op: str, call: Call, x: Node, dim: Any = None, keepdim: bool = False
) -> tuple[Term, Term]:
    """The index is that of the first NaN, or else of the first element that equals the extreme."""
    term = call.get(x, call.dtype_of(x), exact=True)
    dims = dims_of(term, dim)
    extreme = term.reduce(op, dims)
    is_extreme = term.apply("eq", extreme)
    if term.dtype.is_floating:
        is_extreme = is_extreme.apply("or", term.apply("ne", term))
    searched = [size if number in dims else 1 for number, size in enumerate(term.shape)]
    count = product(searched)
    positions = quick_positions(call.builder, count).reshape(searched)
    candidates = is_extreme.apply("where", positions, call.builder.size_as(count, positions.dtype))
    return extreme, candidates.reduce("amin", dims).to(INT64)


def _index(op: str, call: Call, *args: Any, **kwargs: Any) -> Term:
    return _with_index(op, call, *args, **kwargs)[1]


for _name in ("max", "min"):
    _op = f"a{_name}"
    rule(f"{_op}.default", f"{_name}.default")(functools.partial(_extremum, _op))
    rule(f"{_name}.dim")(functools.partial(_with_index, _op))
    rule(f"arg{_name}.default", takes=Takes.NUMBERS)(functools.partial(_index, _op))
