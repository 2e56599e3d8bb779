"""Writes the guards of functions, classes and modules, as far as the code that runs uses them."""

import functools
import gc
import sys
import types
from collections import defaultdict
from typing import Any

import torch

from ..errors import UnreplayableError
from . import purity
from .guards import ABSENT, Path, Read, Source, Test
from .line_names import attributes_of_free
from .objects import FIELDS, Objects, Spelled

_CACHED_FUNCTION = type(functools.cache(len))


class Definitions(Objects):
    def __init__(self, root: Any) -> None:
        super().__init__(root)
        self.caches: list[tuple[Any, int, Path]] = []
        """Each memoised function, and how often it had missed."""
        self.has_custom_function = False
        self._modules: list[tuple[dict[str, Any], Path]] = []
        """The namespaces of modules that the code holds as values."""
        self._functions: dict[int, list[tuple[Any, ...]]] = defaultdict(list)
        """What to look at once a code object runs."""
        self._entered: set[int] = set()

    def enter(self, code: types.CodeType) -> None:
        """A function is about to run, so its closure and its defaults count."""
        self._entered.add(id(code))
        self._queue += self._functions.pop(id(code), ())
        self._drain()

    def _test_definition(self, value: Any, path: Path) -> bool:
        kind = type(value)
        if kind is types.FunctionType and value.__closure__:  # It may hold a model.
            self._load(value, path, self._closure)
        elif kind is types.FunctionType:
            self._fix(value, self._function, ~self.writer.constant(value), value, path)
        elif issubclass(kind, types.ModuleType):
            self._fix(value, self._module, value)
        elif issubclass(kind, type) and purity.is_pure_class(value):
            self._fix(value, self._class, value)
        elif kind is _CACHED_FUNCTION:
            self._fix(value, self._cached_function, value, path)
        else:
            return False
        return True

    def _name(self, name: str) -> None:
        if name in self._names:
            return
        if name in purity.REFLECTIVE_NAMES:
            raise UnreplayableError(f"it uses {name}")
        self._names.add(name)
        self._queue += self._waiting.pop(name, ())
        for namespace, path in self._modules:
            self._module_member(namespace, name, path)
        if name in purity.COMPUTED_ACCESS:
            self._compute_names()

    def _walk(self, namespace: dict[str, Any], name: str, attributes: Any, path: str) -> None:
        remaining = list(attributes)
        while remaining and _is_plain_member(module := namespace.get(name), remaining[0]):
            self._item(namespace, name, path, is_passed=True)
            namespace, name = vars(module), remaining.pop(0)
            path = f"{path}.{name}"
            if name in purity.COMPUTED_ACCESS:
                self._compute_names()
            if name not in namespace:
                self._item(namespace, "__getattr__", path)
        self._item(namespace, name, path)
        for attribute in remaining:
            self._name(attribute)

    def _item(
        self, namespace: dict[str, Any], key: Any, path: Path, is_passed: bool = False
    ) -> None:
        """``is_passed`` is for a module that the code only takes an attribute from."""
        if (id(namespace), key, is_passed) in self._done:
            return
        self._done.add((id(namespace), key, is_passed))
        writer, value = self.writer, dict.get(namespace, key, ABSENT)
        writer.read(Read.ITEM, ~writer.constant(namespace), writer.constant(key), path, "", ())
        if is_passed:
            writer.test(Test.IS, value)
        elif value is sys.modules:
            self._fix(value, self._namespace, value, path)
        else:
            self._test(value, path)

    def _closure(self, source: Source, function: types.FunctionType, path: Path) -> None:
        self._attribute(source, function, "__code__", path)
        writer = self.writer
        writer.read_attribute(source, "__globals__", path)
        writer.test(Test.IS, function.__globals__)
        self._function(source, function, path)

    def _function(self, source: Source, function: types.FunctionType, path: Path) -> None:
        self._named_attributes(source, function, path)
        self._when_entered(source, function)

    def _when_entered(self, source: Source | None, function: types.FunctionType) -> None:
        task = (self._running_function, source, function)
        if id(function.__code__) in self._entered:
            self._queue.append(task)
        else:
            self._functions[id(function.__code__)].append(task)

    def _running_function(self, source: Source | None, function: types.FunctionType) -> None:
        if source is None:
            source = ~self.writer.constant(function)
        code, path = function.__code__, function.__qualname__
        self._attribute(source, function, "__code__", path)
        if function.__defaults__:  # Without any, the call gave every argument.
            self._attribute(source, function, "__defaults__", path)
        if function.__kwdefaults__:
            self._attribute(source, function, "__kwdefaults__", path)
        if cells := function.__closure__:
            writer = self.writer
            writer.read_attribute(source, "__closure__", path)
            source = writer.load(Test.TYPED, cells, path)
            writer.read(Read.SEQUENCE, source, len(cells), path, "", ())
            for name, cell in zip(code.co_freevars, cells, strict=True):
                if id(cell) in self.sources:
                    writer.same(self.sources[id(cell)])
                elif _holds_module(cell) and (chains := attributes_of_free(code, name)) is not None:
                    self._queue.append(
                        (self._module_cell, writer.load(Test.TYPED, cell, name), cell, name, chains)
                    )
                else:
                    self._load(cell, name, self._cell)

    def _cell(self, source: Source, cell: types.CellType, path: Path) -> None:
        self.writer.read_attribute(source, "cell_contents", path)
        self._test((*gc.get_referents(cell), ABSENT)[0], path)

    def _module_cell(self, source: Source, cell: Any, name: str, chains: Any) -> None:
        """An enclosing function has imported it."""
        self.writer.read_attribute(source, "cell_contents", name)
        self.writer.test(Test.IS, module := cell.cell_contents)
        for first, *rest in chains:
            self._when_named(
                Spelled(first), self._walk, vars(module), first, rest, f"{name}.{first}"
            )

    def _class(self, kind: type) -> None:
        if (id(kind), "class", False) in self._done or purity.is_native_class(kind):
            return
        self._done.add((id(kind), "class", False))
        writer, path = self.writer, kind.__name__
        writer.read_attribute(~writer.constant(kind), "__mro__", path)
        writer.test(Test.IS, kind.__mro__)
        members = gc.get_referents(vars(kind))[0]
        source, is_library = ~writer.constant(members), purity.is_library_class(kind)
        writer.read(Read.DICT, source, len(members), path, ".{}", list(members))
        for name, member in members.items():
            writer.test(Test.IS, name)
            writer.test(Test.IS, member)
            self._class_member(source, members, Spelled(name) if is_library else name, path)
        if issubclass(kind, torch.autograd.Function) and (
            code := getattr(kind.forward, "__code__", None)
        ):
            self._functions[id(code)].append((setattr, self, "has_custom_function", True))
        for other in (*kind.__mro__[1:], type(kind)):
            self._class(other)

    def _class_member(self, source: Source, members: dict[str, Any], name: str, path: Path) -> None:
        """Python calls special methods with no name in the code."""
        member = members[name]
        parts = [member]
        if type(member) in (property, classmethod, staticmethod):
            parts = [getattr(member, field) for field in FIELDS[type(member)]]
        for part in parts:
            if type(part) is types.FunctionType:
                self._when_entered(None, part)
                if vars(part) and not vars(part).keys() <= {"__wrapped__", "__isabstractmethod__"}:
                    constant = ~self.writer.constant(part)
                    self._when_named(name, self._named_attributes, constant, part, path)
            elif name.startswith("__") and callable(part) and not isinstance(part, type):
                if not (purity.is_native_function(part) and purity.is_pure_function(part)):
                    self._names.add(name)
                    self._queue.append((self._member, source, members, name, path))
            elif part is not None and type(part) not in purity.VALUE_TYPES:
                self._when_named(name, self._member, source, members, name, path)
            elif type(part) is str:
                self._strings.add(part)

    def _module(self, module: types.ModuleType) -> None:
        self._class(type(module))
        self._namespace(vars(module), module.__name__)

    def _namespace(self, namespace: dict[str, Any], path: Path) -> None:
        self._modules.append((namespace, path))
        for name in (*self._names, "__getattr__"):
            self._module_member(namespace, name, path)

    def _module_member(self, namespace: dict[str, Any], name: str, path: Path) -> None:
        if name in namespace:
            self._queue.append((self._item, namespace, name, (path, ".{}", name)))
        elif (id(namespace), "size", True) not in self._done:
            # One check stands for all the names that it lacks.
            self._done.add((id(namespace), "size", True))
            self._queue.append((self._call, ~self.writer.constant(namespace), namespace, len, path))

    def _cached_function(self, function: Any, path: Path) -> None:
        """A hit runs no Python. So each entry must stay, and a miss is a change of state."""
        self.caches.append((function, function.cache_info().misses, path))
        source, held = ~self.writer.constant(function), gc.get_referents(function)
        self._attribute(source, function, "__wrapped__", path)
        position = next(n for n, part in enumerate(held) if part is function.__wrapped__)
        entries = held[position - 1]
        if function.cache_info().maxsize is None:
            for key in list(entries):
                self._item(entries, key, path)
            return
        for key in list(entries):
            self._item(entries, key, path, is_passed=True)
        results = held[1 : position - 1][1::3]  # Each link gives its key, its result and its type.
        self._container(~self.writer.constant(results), results, path)


def _is_plain_member(module: Any, name: str) -> bool:
    return type(module) is types.ModuleType and name != "__dict__"


def _holds_module(cell: types.CellType) -> bool:
    return [type(held) for held in gc.get_referents(cell)] == [types.ModuleType]
