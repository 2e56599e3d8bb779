"""A tensor's bits, read as another dtype."""

from typing import Any

from torch.fx import Node

from ..._ir.builder import Term
from ..._ir.dtypes import BOOL
from ..._ir.errors import DeclinedError
from ..call import Call
from .places import stored
from .registry import Role, rule


@rule("view.dtype", role=Role.VIEW)
def bitcast(call: Call, x: Node, dtype: Any) -> Term:
    term = stored(call, x)
    if term.dtype.size != call.dtype.size or BOOL in (term.dtype, call.dtype):
        raise DeclinedError("a view as a dtype of another size, or of bools")
    return term.bitcast(call.dtype)
