"""Lowering rules. Importing a module registers its rules."""

from . import (  # noqa: F401
    activations,
    ascend,
    attention,
    bits,
    constants,
    extremes,
    formulas,
    indexing,
    layout,
    losses,
    norms,
    one_hot,
    padding,
    pointwise,
    pooling,
    products,
    reductions,
    resizing,
    writes,
)
from .registry import RULES, Role, overloads_named

__all__ = ["RULES", "Role", "overloads_named"]
