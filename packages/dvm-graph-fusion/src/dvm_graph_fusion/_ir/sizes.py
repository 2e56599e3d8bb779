"""Sizes that may depend on a region's integer arguments.

A size is an ``int`` or a polynomial. Polynomials are kept in one normal form, so ``==`` proves
equality. Their variables, the atoms, are arguments or functions of sizes, and are never negative.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

Atom = tuple[Any, ...]
Monomial = tuple[Atom, ...]

FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": torch.sym_max,
    "min": torch.sym_min,
}


@dataclass(frozen=True)
class Polynomial:
    terms: tuple[tuple[Monomial, int], ...]
    """Monomials with their coefficients, the leading one first."""

    def __add__(self, other: "Size") -> "Size":
        return _collect([*self.terms, *_terms(other)])

    def __mul__(self, other: "Size") -> "Size":
        return _collect(
            (tuple(sorted(left + right, key=repr)), a * b)
            for left, a in self.terms
            for right, b in _terms(other)
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: "Size") -> "Size":
        return self + other * -1

    def __rsub__(self, other: "Size") -> "Size":
        return self * -1 + other

    def __repr__(self) -> str:
        def show(monomial: Monomial, coefficient: int) -> str:
            factors = [f"arg{a[1]}" if a[0] == "arg" else f"{a[0]}{a[1:]}" for a in monomial]
            if coefficient != 1 or not factors:
                factors.insert(0, str(coefficient))
            return "*".join(factors)

        return " + ".join(show(*term) for term in self.terms)


Size = int | Polynomial
Shape = tuple[Size, ...]


def argument(position: int) -> Size:
    return function("arg", position)


def function(name: str, *operands: Size) -> Size:
    return Polynomial(((((name, *operands),), 1),))


def _terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(size, Polynomial):
        return size.terms
    return (((), size),) if size else ()


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Size:
    totals: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        totals[monomial] = totals.get(monomial, 0) + coefficient
    kept = [term for term in totals.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return totals.get((), 0)
    kept.sort(key=lambda term: (-len(term[0]), [repr(atom) for atom in term[0]]))
    return Polynomial(tuple(kept))


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def contiguous_strides(shape: Sequence[Size]) -> Shape:
    return tuple(product(shape[dim + 1 :]) for dim in range(len(shape)))


def replaced(shape: Shape, dim: int, size: Size) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


def broadcast_shape(shapes: Sequence[Shape]) -> Shape | None:
    """None if the sizes cannot be proved to match."""
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if result[dim] == 1:
                result[dim] = size
            elif size not in (1, result[dim]):
                return None
    return tuple(result)


def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """``dividend / divisor`` if that is whole for every value of the arguments."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor if dividend % divisor == 0 else None
    leading, scale = _terms(divisor)[0]
    quotient: Size = 0
    while dividend != 0:
        monomial, coefficient = _terms(dividend)[0]
        if coefficient % scale or Counter(leading) - Counter(monomial):
            return None
        rest = tuple((Counter(monomial) - Counter(leading)).elements())
        step = _collect([(rest, coefficient // scale)])
        quotient = quotient + step
        dividend = dividend - step * divisor
    return quotient


def at_most(small: Size, large: Size) -> bool:
    """True only if ``small <= large`` for every value of the arguments."""
    return all(coefficient >= 0 for _, coefficient in _terms(large - small))


def evaluate(size: Size, args: Sequence[Any]) -> Any:
    """The size's value. The arguments may be ints or SymInts."""
    if isinstance(size, int):
        return size
    total = 0
    for monomial, coefficient in size.terms:
        total += coefficient * math.prod([_evaluate_atom(atom, args) for atom in monomial])
    return total


def evaluate_all(sizes: Iterable[Size], args: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([size if type(size) is int else evaluate(size, args) for size in sizes])


def _evaluate_atom(atom: Atom, args: Sequence[Any]) -> Any:
    if atom[0] == "arg":
        return args[atom[1]]
    return FUNCTIONS[atom[0]](*evaluate_all(atom[1:], args))
