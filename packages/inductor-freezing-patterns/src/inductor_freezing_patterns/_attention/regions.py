"""Proves inequalities between indices and sizes, for every size that the graph accepts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from .. import _compat

# No machine holds attention over this many positions.
MAX_SIZE = 1 << 40


class UndecidedError(Exception):
    """The value differs within the region, or could not be shown not to."""


def as_expression(size: Any) -> Any:
    """A Python number, or a SymPy expression in the graph's size symbols."""
    if isinstance(size, torch.SymFloat | torch.SymBool):
        raise UndecidedError
    return simplest(size.node.expr) if isinstance(size, torch.SymInt) else size


def simplest(value: Any) -> Any:
    return int(value) if isinstance(value, sympy.Integer) else value


@dataclass(frozen=True)
class Index:
    """A variable with any number of valid bounds, in terms of earlier indices and of sizes."""

    symbol: sympy.Symbol
    lowest: tuple[Any, ...]
    highest: tuple[Any, ...]


@dataclass(frozen=True)
class Region:
    """A set of positions in a tensor."""

    shape_env: Any
    sizes: frozenset[Any]
    """The symbols that are at most ``MAX_SIZE``."""
    indices: tuple[Index, ...] = ()

    def along(self, lowest: Sequence[Any], highest: Sequence[Any]) -> tuple["Region", Any]:
        """The region with one more index, and that index."""
        index = Index(sympy.Dummy(integer=True), tuple(lowest), tuple(highest))
        return Region(self.shape_env, self.sizes, (*self.indices, index)), index.symbol

    def proves(self, nonnegative: Any) -> bool:
        """Whether the expression is at least 0 everywhere. This never adds a guard."""
        expression = sympy.expand(nonnegative)
        if expression.is_number:
            return bool(expression >= 0)
        for index in reversed(self.indices):
            if expression.has(index.symbol):
                slope = expression.coeff(index.symbol)
                rest = sympy.expand(expression - slope * index.symbol)
                if not slope.is_number or rest.has(index.symbol):
                    return False
                bounds = index.lowest if slope > 0 else index.highest
                return any(self.proves(rest + slope * bound) for bound in bounds)
        ranges = {symbol: self._range(symbol) for symbol in expression.free_symbols}
        return bool(_compat.bound_expression(expression, ranges).lower >= 0)

    def _range(self, symbol: Any) -> Any:
        known = self.shape_env.bound_sympy(symbol)
        return known & _compat.value_range(-MAX_SIZE, MAX_SIZE) if symbol in self.sizes else known

    def check_fits(self, value: Any, dtype: torch.dtype) -> None:
        """Expressions are exact, so they stand only for integers that cannot wrap round."""
        limits = torch.iinfo(dtype)
        if not (self.proves(value - limits.min) and self.proves(limits.max - value)):
            raise UndecidedError

    def is_nonnegative(self, value: Any) -> bool:
        """Whether an integer is at least 0, if that is the same throughout."""
        if self.proves(value):
            return True
        if self.proves(-value - 1):
            return False
        raise UndecidedError

    def is_zero(self, value: Any) -> bool:
        if self.proves(value - 1) or self.proves(-value - 1):
            return False
        if self.proves(value) and self.proves(-value):
            return True
        raise UndecidedError
