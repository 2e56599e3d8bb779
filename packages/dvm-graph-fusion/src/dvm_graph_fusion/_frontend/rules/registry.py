"""The lowering rules, by ATen overload."""

import difflib
import enum
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from .operands import Takes

Function = TypeVar("Function", bound=Callable[..., Any])


class Role(enum.Enum):
    WORK = enum.auto()
    VIEW = enum.auto()
    """Repeated in each region that needs it, and left in the graph for other users."""
    CONSTANT = enum.auto()
    """Likewise."""
    WIDENING = enum.auto()
    """A cast that is cheaper to repeat in each region than to store."""
    PRODUCT = enum.auto()
    """Goes to BLAS before the region's kernels, so its operands come from outside."""
    STENCIL = enum.auto()
    """Reads each element several times, so its operand is stored first."""


class Rule(NamedTuple):
    lower: Callable[..., Any]
    """Takes a ``Call``, then the op's own arguments. Returns a term for each result."""
    role: Role
    takes: Takes
    moves: bool
    """It only moves or casts values, so it takes the dtypes that have no arithmetic."""
    looks_back: bool
    """Whether it is taken depends on the ops that made its operands."""
    overwrites: bool
    """It pays only where the result may take its first operand's memory."""


RULES: dict[str, Rule] = {}


def rule(
    *overloads: str,
    role: Role = Role.WORK,
    takes: Takes = Takes.ANY,
    moves: bool = False,
    looks_back: bool = False,
    overwrites: bool = False,
) -> Callable[[Function], Function]:
    """Overloads are in the ``aten`` namespace unless they name another."""

    def register(lower: Function) -> Function:
        for overload in overloads:
            name = overload if overload.count(".") == 2 else f"aten.{overload}"
            RULES[name] = Rule(
                lower, role, takes, moves or role == Role.VIEW, looks_back, overwrites
            )
        return lower

    return register


def overloads_named(text: str) -> list[str]:
    """Of the ops that have rules, those that a user means by a name."""

    def short(overload: str) -> str:
        return overload.split(".")[1]

    def plain(name: str) -> str:
        """``softmax`` and ``layer_norm`` are ``_softmax`` and ``native_layer_norm`` in a graph."""
        return name.lstrip("_").removeprefix("native_").removeprefix("fused_")

    found = [
        name
        for name in RULES
        if f"{name}.".startswith((f"{text}.", f"aten.{text}."))
        or plain(text.removeprefix("aten.")) == plain(short(name))
    ]
    if not found:
        valid = sorted({plain(short(name)) for name in RULES})
        close = difflib.get_close_matches(text, valid, n=1)
        hint = f" (did you mean {close[0]!r}?)" if close else ""
        raise ValueError(f"cannot deny {text!r}{hint}; the valid ops are: {', '.join(valid)}")
    return found
