"""Lowering rules. Importing a module registers its rules."""

from . import (  # noqa: F401
    ascend,
    attention,
    indexing,
    layout,
    norms,
    pointwise,
    pooling,
    products,
    reductions,
)
from .registry import RULES, Role, overloads_named

__all__ = ["RULES", "Role", "overloads_named"]
