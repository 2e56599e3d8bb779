"""Proves from a function's bytecode that a number is only computed with, and never looked at.

A formula is Python's arithmetic on such numbers and on constants. It may be stored in a local, be
an operand of an operator, or be an argument of a call. The last two are *sites*, and the recording
must show that a torch function took it there.
"""

import dis
import functools
import inspect
import operator
from collections import Counter
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any, NamedTuple

from .line_names import Instruction, instructions

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
}
_SYMBOLS = [symbol for _, symbol in dis._nb_ops]  # type: ignore[attr-defined]
_IDLE = ("PRECALL", "KW_NAMES", "PUSH_NULL", "NOP", "RESUME")
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF")
_STORES = ("STORE_FAST", "DELETE_FAST")


class Formula(NamedTuple):
    compute: Callable[[Mapping[str, Any]], Any]
    parameters: frozenset[str]


class Site(NamedTuple):
    formula: Formula
    callee: str | None
    """The last name in what is called; None for an operator."""


Entry = Formula | str | None
"""On the stack: a formula, the name by which something else was found, or neither."""


class Uses(NamedTuple):
    sites: dict[int, Site]
    """By their offsets."""
    stored: list[Formula]
    unobserved: set[str]
    """The parameters that have no other use."""


def uses_of(code: CodeType, parameters: set[str]) -> Uses:
    reader = _Reader(code, parameters)
    targets = set(dis.findlabels(code.co_code))  # type: ignore[arg-type]
    for step in reader.steps:
        if step.offset in targets:
            reader.observe_all()
        reader.read(step)
    unobserved = set() if "vars" in code.co_names else parameters - reader.observed
    return Uses(reader.sites, list(reader.variables.values()), unobserved)


class _Reader:
    def __init__(self, code: CodeType, parameters: set[str]) -> None:
        self.steps = instructions(code)
        self.stores = Counter(step.value for step in self.steps if step.op in _STORES)
        self.sites: dict[int, Site] = {}
        self.stack: list[Entry] = []
        self.observed = {
            name for name in parameters if self.stores[name] or name in code.co_cellvars
        }
        self.variables = {
            name: Formula(operator.itemgetter(name), frozenset([name]))
            for name in parameters - self.observed
        }
        self.has_a_value = set(inspect.getargs(code).args)
        self.has_a_value.update(filter(None, inspect.getargs(code)[1:]))
        """Or may have, before the one place that stores to it."""

    def read(self, step: Instruction) -> None:
        offset, _, op, value = step
        if op == "LOAD_FAST":
            self.has_a_value.add(value)
            self.stack.append(self.variables.get(value))
        elif op == "LOAD_CONST":
            is_number = type(value) in (int, float)
            self.stack.append(Formula(lambda _: value, frozenset()) if is_number else None)
        elif op in _LOADS:
            self.stack.append(None)
        elif op in ("LOAD_ATTR", "LOAD_METHOD"):
            self._observe(self._pop())
            self.stack.append(value)
        elif op == "STORE_FAST":
            self._store(value, self._pop())
        elif op == "UNARY_NEGATIVE":
            self.stack.append(_combined(operator.neg, self._pop()))
        elif op in ("BINARY_OP", "COMPARE_OP"):
            self._operator(offset, _SYMBOLS[value].rstrip("=") if op == "BINARY_OP" else "")
        elif op in ("CALL", "CALL_KW"):
            arguments = [self._pop() for _ in range(value + (op == "CALL_KW"))]
            self._observe(callee := self._pop())
            self._site(offset, arguments, callee if isinstance(callee, str) else "")
        elif op not in _IDLE:
            self.observe_all()

    def observe_all(self) -> None:
        while self.stack:
            self._observe(self.stack.pop())

    def _pop(self) -> Entry:
        return self.stack.pop() if self.stack else None

    def _observe(self, entry: Entry) -> None:
        if isinstance(entry, Formula):
            self.observed |= entry.parameters

    def _store(self, name: str, entry: Entry) -> None:
        is_only_value = self.stores[name] == 1 and name not in self.has_a_value
        if isinstance(entry, Formula) and entry.parameters and is_only_value:
            self.variables[name] = entry
        else:
            self._observe(entry)

    def _operator(self, offset: int, symbol: str) -> None:
        right, left = self._pop(), self._pop()
        if symbol in _ARITHMETIC and (formula := _combined(_ARITHMETIC[symbol], left, right)):
            self.stack.append(formula)
        else:
            self._site(offset, [left, right], None)

    def _site(self, offset: int, entries: list[Entry], callee: str | None) -> None:
        formulas = [entry for entry in entries if isinstance(entry, Formula) and entry.parameters]
        if len(formulas) == 1:
            self.sites[offset] = Site(formulas[0], callee)
        else:
            for formula in formulas:
                self._observe(formula)
        self.stack.append(None)


def _combined(function: Callable[..., Any], *entries: Entry) -> Formula | None:
    formulas = [entry for entry in entries if isinstance(entry, Formula)]
    if len(formulas) < len(entries):
        return None
    parameters = functools.reduce(operator.or_, (formula.parameters for formula in formulas))
    return Formula(lambda values: function(*(f.compute(values) for f in formulas)), parameters)
