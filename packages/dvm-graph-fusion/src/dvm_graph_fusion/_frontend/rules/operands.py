"""Which operands a rule takes.

Tracing lets through much that eager's kernels refuse. Such a node stays with PyTorch, which raises
its own error at each call. So these checks may be stricter than eager, but never more lenient.
"""

import enum
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from ... import _compat
from ..._ir.dtypes import BOOL, INT64, DType, dtype_named
from ..._ir.errors import DeclinedError
from ..._ir.reference import torch_dtype
from ..call import Call
from ..description import Description
from ..effects import op_name


class RefusedError(DeclinedError):
    """Eager may raise an error for this node."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what}, which eager may refuse")


class Takes(enum.Enum):
    ANY = enum.auto()
    """Whatever promotes to the result's dtype."""
    NUMBERS = enum.auto()
    """No operand is a bool."""
    BITS = enum.auto()
    """No operand is a float."""
    FLOATS = enum.auto()
    """Every tensor is of a float dtype."""
    ONE_FLOAT = enum.auto()
    """Every tensor, apart from indices, is of the same float dtype."""
    NORM = enum.auto()
    """Likewise; but where eager allows, a 16-bit input may have float32 parameters."""
    BATCH_NORM = enum.auto()
    """Likewise, and eager always allows it."""


_PARAMETERS = ("weight", "bias", "running_mean", "running_var")
# A norm's forward saves these for its backward. Tracing does not always know their true dtype.
_SAVED = ("mean", "rstd", "save_mean", "save_invstd")
# Eager makes a tensor of this argument. It converts every other number, and checks that it fits.
_UNCHECKED_NUMBERS = ("other",)


def check_operands(call: Call, takes: Takes) -> None:
    node = call.node
    schema = _compat.schema_of(node.target).arguments
    given = {argument.name: value for argument, value in zip(schema, node.args, strict=False)}
    values = {
        name: call.builder.describe(value) if isinstance(value, Node) else value
        for name, value in {**given, **node.kwargs}.items()
    }
    numbers = {a.name: values.get(a.name) for a in schema if "number" in str(a.type)}
    for name, number in numbers.items():
        if number is not None and name not in _UNCHECKED_NUMBERS and call.dtype is not BOOL:
            check_fits(number, call.dtype)
    if takes != Takes.ANY:
        _check_dtypes(call, values, takes)


def check_fits(number: Any, dtype: DType) -> None:
    """Of a number or a tensor of one. A value that may change must fit whatever it becomes."""
    if isinstance(number, Description):
        widest = number.torch_dtype
    elif isinstance(number, torch.SymInt):
        widest = torch_dtype(INT64)
    elif isinstance(number, int | float):
        least, most = _limits(torch_dtype(dtype))
        if not least <= number <= most and (math.isfinite(number) or not dtype.is_floating):
            raise RefusedError(f"a number outside the range of {dtype}")
        return
    else:
        widest = torch.float64
    (least, most), (lowest, highest) = _limits(torch_dtype(dtype)), _limits(widest)
    if lowest < least or highest > most:
        raise RefusedError(f"a number that can be outside the range of {dtype}")


def known(number: Any) -> Any:
    """A number that decides the formula, or whether eager raises, must be a constant."""
    if isinstance(number, Node):
        raise DeclinedError("a parameter that is not a constant")
    return number


def _limits(dtype: torch.dtype) -> tuple[float, float]:
    if dtype == torch.bool:
        return 0, 1
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return limits.min, limits.max


def _check_dtypes(call: Call, values: Mapping[str, Any], takes: Takes) -> None:
    indices = ("target",) if "nll_loss" in op_name(call.node) else ("indices",)
    tensors = {
        name: value.torch_dtype
        for name, value in values.items()
        if isinstance(value, Description) and name not in indices
    }
    if takes == Takes.NUMBERS:
        if torch.bool in tensors.values() or isinstance(values.get("other"), bool | torch.SymBool):
            raise RefusedError("arithmetic on a bool")
    elif takes == Takes.BITS:
        if call.dtype.is_floating:
            raise RefusedError("a bitwise op on floats")
    elif not all(dtype.is_floating_point for dtype in tensors.values()):
        raise RefusedError("an operand that is not a float")
    elif takes != Takes.FLOATS and not _are_alike(call, tensors, takes):
        raise RefusedError("operands of different dtypes")


def _are_alike(call: Call, tensors: Mapping[str, torch.dtype], takes: Takes) -> bool:
    def dtypes(names: Any) -> set[torch.dtype]:
        return {tensors[name] for name in names if name in tensors}

    data = dtypes(tensors.keys() - {*_PARAMETERS, *_SAVED})
    either = {*data, *(torch_dtype(dtype_named(dtype).computed_in) for dtype in data)}
    may_mix = takes == Takes.BATCH_NORM or (takes == Takes.NORM and call.target.eager.mixes_norms)
    parameters = dtypes(_PARAMETERS)
    are_uniform = len(data) == 1 and len(parameters) <= 1
    return are_uniform and parameters <= (either if may_mix else data) and dtypes(_SAVED) <= either
