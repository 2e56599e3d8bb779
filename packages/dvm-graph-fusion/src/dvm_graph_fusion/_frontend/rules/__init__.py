"""Lowering rules. Importing a module registers its rules."""

from . import ascend, layout, norms, pointwise, pooling, products, reductions  # noqa: F401
from .registry import RULES, Role, overloads_named

__all__ = ["RULES", "Role", "overloads_named"]
