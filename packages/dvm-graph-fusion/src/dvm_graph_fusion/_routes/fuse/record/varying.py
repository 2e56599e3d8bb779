"""Lets a number that changes between calls be an argument of the kernels, where that is safe."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ...._frontend.description import Description
from ..tape import Tape
from .number_uses import Formula, Site, Uses, uses_of
from .session import TORCH_FOLDER

Key = int | str
"""An argument's position or keyword."""
Trace = Callable[[FrameType, str, Any], Any]

# Each hands its number to one ATen op, whatever its value.
_FUNCTIONS = frozenset(
    "add sub mul div truediv rsub rdiv rtruediv lerp addcmul addcdiv eq ne lt le gt ge".split()  # noqa: SIM905
)
_LIMITS = {int: 2.0**53, float: torch.finfo(torch.float32).max}


class Number(NamedTuple):
    """One input of a recording. Eager refuses some that do not fit in the tensors' dtype."""

    formula: Formula
    kind: type
    limit: float


class Arithmetic(NamedTuple):
    """Does at each call what Python did with the numbers."""

    keys: dict[str, Key]
    numbers: list[Number]
    stored: list[Formula]
    """No op need take these, but they can still fail."""

    def compute(self, args: Any, kwargs: Any) -> list[Any] | None:
        given = {n: args[k] if isinstance(k, int) else kwargs[k] for n, k in self.keys.items()}
        try:
            values: list[Any] = [number.formula.compute(given) for number in self.numbers]
            for formula in self.stored:
                formula.compute(given)
        except (ArithmeticError, TypeError, ValueError):
            return None
        for value, number in zip(values, self.numbers, strict=True):
            if not (abs(value) <= number.limit and type(value) is number.kind):
                return None
        return values


def number_arguments(args: Any, kwargs: Any) -> dict[Key, str]:
    """The text tells 0.0 from -0.0, and NaN equals itself."""
    given = (*enumerate(args), *kwargs.items())
    return {key: repr(value) for key, value in given if type(value) in (int, float)}


class VaryingNumbers:
    def __init__(self, function: Any, args: Any, kwargs: Any, changing: Collection[Key]) -> None:
        self.nodes: dict[Node, Number] = {}
        self._code, self._keys = _parameters(
            function, number_arguments(args, kwargs) if changing else ()
        )
        self._given = {
            n: args[k] if isinstance(k, int) else kwargs[k] for n, k in self._keys.items()
        }
        self._uses = uses_of(self._code, set(self._keys)) if self._keys else Uses({}, [], set())
        self._varying = {name for name in self._uses.unobserved if self._keys[name] in changing}
        self.is_looking = bool(self._varying)
        self._pending: Site | None = None
        self._has_begun = self._is_running = self._saw_opcodes = False

    @property
    def varying(self) -> set[Key]:
        """The arguments whose values nothing but ATen ops has seen so far."""
        return {self._keys[name] for name in self._varying}

    def finish(self) -> Arithmetic | None:
        self._give_up_site()
        if not self._saw_opcodes:
            self._varying.clear()
        if not (self._varying or self.nodes):
            return None
        return Arithmetic(self._keys, list(self.nodes.values()), self._uses.stored)

    def on_call(self, frame: FrameType, trace: Trace) -> Trace:
        """Only torch's code may have the numbers apart from the function itself."""
        if frame.f_code is self._code and not self._has_begun:
            self._has_begun = self._is_running = True
            if any(frame.f_locals[name] is not value for name, value in self._given.items()):
                self._varying.clear()
            return self._opcode_watcher(frame, trace)
        if not frame.f_code.co_filename.startswith((TORCH_FOLDER, contextlib.__file__, "<frozen")):
            self._give_up_site()
            if not self._is_running:
                self._varying.clear()
        return trace

    def on_function(self, name: str, tape: Tape, count: int) -> None:
        """A torch function has returned, and the tape had ``count`` nodes before it."""
        site = self._pending
        if site and name.strip("_") in _FUNCTIONS and site.callee in (None, name):
            value = site.formula.compute(self._given)
            added = itertools.islice(reversed(tape.graph.nodes), len(tape.graph.nodes) - count)
            places = [(node, key) for node in added for key in _places_of(value, node)]
            # An op is not handed a default, which is 1.
            if len(places) == 1 and value != 1 and type(value) in _LIMITS:
                self._substitute(site, value, *places[0], tape)
        self._give_up_site()

    def _substitute(self, site: Site, value: Any, node: Node, key: Key, tape: Tape) -> None:
        operand = node.all_input_nodes[0].meta["val"]
        if not (isinstance(operand, Description) and operand.torch_dtype.is_floating_point):
            return
        number = tape.placeholder(value)
        if isinstance(key, int):
            node.update_arg(key, number)
        else:
            node.update_kwarg(key, number)
        limit = min(torch.finfo(operand.torch_dtype).max, _LIMITS[type(value)])
        self.nodes[number] = Number(site.formula, type(value), limit)
        self._pending = None

    def _opcode_watcher(self, frame: FrameType, trace: Trace) -> Trace:
        def watch(frame: FrameType, event: str, arg: Any) -> Any:
            if event == "opcode":
                self._give_up_site()
                site = self._uses.sites.get(frame.f_lasti)
                self._pending = site if site and site.formula.parameters & self._varying else None
                self._saw_opcodes = True
            elif event == "exception":  # Another value might not have raised it.
                self._varying.clear()
            elif event == "return":
                self._is_running = False
            trace(frame, event, arg)
            return watch

        frame.f_trace, frame.f_trace_opcodes = watch, True
        return watch

    def _give_up_site(self) -> None:
        if self._pending is not None:
            self._varying -= self._pending.formula.parameters
            self._pending = None


def _parameters(function: Any, keys: Collection[Key]) -> tuple[Any, dict[str, Key]]:
    """The code that is handed the arguments, and what it calls those with these keys."""
    if keys and isinstance(function, torch.nn.Module):
        function = function.forward
    inner = inspect.unwrap(getattr(function, "__func__", function)) if keys else None
    if not inspect.isfunction(inner) or inspect.isgeneratorfunction(inner):
        return None, {}
    code = inner.__code__
    positional = code.co_varnames[inspect.ismethod(function) : code.co_argcount]
    named = code.co_varnames[code.co_posonlyargcount : code.co_argcount + code.co_kwonlyargcount]
    found: dict[str, Key] = {name: n for n, name in enumerate(positional) if n in keys}
    return code, found | {name: name for name in named if name in keys}


def _places_of(value: Any, node: Node) -> Iterator[Key]:
    given: list[tuple[Key, Any]] = [*enumerate(node.args), *node.kwargs.items()]
    for key, argument in given:
        if type(argument) is type(value) and argument == value:
            yield key
