"""The numbers, tensors and functions that a function can reach other than through its arguments.

It follows globals, closures, defaults, containers and the attributes that the user's code names.
"""

import contextlib
import dis
import functools
import numbers
import operator
import sys
import types
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sized
from typing import Any

import torch
from torch.utils.weak import WeakIdRef

# Every call reads them all again.
MAX_PLACES = 4096

Place = Callable[[], Any]

_LIBRARIES = frozenset({"torch", "numpy", "dvm_graph_fusion", *sys.stdlib_module_names})
_PLAIN = (numbers.Number, str, torch.dtype, torch.device)
# These tell a number from its stand-in.
_INSPECTORS = ("type", "id")


class Surroundings:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._names: set[str] = set()
        self._walk(function)

    def is_current(self) -> bool:
        values_are_same = all(map(operator.is_, map(operator.call, self._places), self._values))
        return values_are_same and list(map(len, self._containers)) == self._lengths

    def accept_growth(self) -> None:
        """What a recording itself appends, as to a log, is no reason for another."""
        self._lengths = list(map(len, self._containers))

    def _walk(self, function: Callable[..., Any]) -> None:
        """Code that is found late may name an attribute of an object that was found early."""
        known = -1
        while known < len(self._names):
            known = len(self._names)
            self._places: list[Place] = []
            self._values: list[Any] = []
            self._containers: list[Sized] = []
            self.inspects_types = False
            pending, seen = deque([function]), {id(function)}
            while pending and not self.is_too_large:
                for place in self._places_in(pending.popleft()):
                    self._places.append(place)
                    self._values.append(value := place())
                    if id(value) not in seen:
                        seen.add(id(value))
                        pending.append(value)
                    if self.is_too_large:
                        break
        self.accept_growth()
        self.tensors = [value for value in self._values if isinstance(value, torch.Tensor)]
        described = enumerate(map(_described, self._values))
        self.key: Hashable = tuple(pair for pair in described if pair[1] is not None)

    @property
    def is_too_large(self) -> bool:
        return len(self._places) > MAX_PLACES

    def _places_in(self, owner: Any) -> Iterator[Place]:
        if isinstance(owner, dict | list | tuple | deque):
            self._containers.append(owner)
            keys = list(owner) if isinstance(owner, dict) else range(len(owner))
            yield from (functools.partial(_item, owner, key) for key in keys)
        elif isinstance(owner, types.FunctionType):
            yield from self._places_of_function(owner)
        elif isinstance(owner, types.MethodType):
            yield from _attributes(owner, "__self__", "__func__")
        elif isinstance(owner, functools.partial):
            yield from _attributes(owner, "func", "args", "keywords")
        elif isinstance(owner, property | staticmethod | classmethod):
            yield from _attributes(owner, "fget", "__func__")
        elif isinstance(owner, types.ModuleType | type):
            yield from self._named_members(owner)
        elif not isinstance(owner, (torch.Tensor, *_PLAIN)):
            yield from self._places_of_instance(owner)

    def _places_of_function(self, function: types.FunctionType) -> Iterator[Place]:
        if _is_library(function.__globals__.get("__name__", "")):
            yield from _attributes(function, "__wrapped__")
            return
        for code in _with_nested(function.__code__):
            self._names.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
            loaded = {op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"}
            self.inspects_types |= not loaded.isdisjoint(_INSPECTORS)
            yield from (functools.partial(function.__globals__.get, n) for n in sorted(loaded))
        yield from (functools.partial(_contents, cell) for cell in function.__closure__ or ())
        yield from _attributes(function, "__defaults__", "__kwdefaults__")
        yield from self._named_entries(vars(function))

    def _named_members(self, owner: types.ModuleType | type) -> Iterator[Place]:
        if isinstance(owner, types.ModuleType):
            namespaces: list[Any] = [] if _is_library(owner.__name__) else [vars(owner)]
        else:
            namespaces = [vars(base) for base in owner.__mro__ if not _is_library(base.__module__)]
        for namespace in namespaces:
            yield from self._named_entries(namespace, "__call__", "forward")

    def _places_of_instance(self, owner: Any) -> Iterator[Place]:
        yield functools.partial(type, owner)
        if isinstance(owner, torch.nn.Module):  # torch's own code reads these, by any name.
            yield functools.partial(vars, owner)
        elif hasattr(owner, "__dict__"):
            self._containers.append(vars(owner))
            yield from self._named_entries(vars(owner))
        else:
            for name in sorted(self._names):
                if isinstance(getattr(type(owner), name, None), types.MemberDescriptorType):
                    yield from _attributes(owner, name)

    def _named_entries(self, namespace: Any, *also: str) -> Iterator[Place]:
        for name in list(namespace):
            if name in self._names or name in also:
                yield functools.partial(namespace.get, name)


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)


def _attributes(owner: Any, *names: str) -> Iterator[Place]:
    return (functools.partial(getattr, owner, name, None) for name in names)


def _item(container: Any, key: Any) -> Any:
    if isinstance(container, dict):
        return dict.get(container, key)
    return container[key] if key < len(container) else None


def _contents(cell: types.CellType) -> Any:
    with contextlib.suppress(ValueError):  # not assigned yet
        return cell.cell_contents
    return None


def _described(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return WeakIdRef(value)
    if isinstance(value, _PLAIN):
        return repr(value)  # tells 0.0 from -0.0, and NaN equals itself
    if isinstance(value, types.FunctionType):
        return value.__code__
    return value if isinstance(value, types.BuiltinFunctionType | type) else None
