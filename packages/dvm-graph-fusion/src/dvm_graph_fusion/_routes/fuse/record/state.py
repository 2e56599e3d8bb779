"""Guards every Python object that a call can reach, before the call can have changed it.

It starts from the callable and its arguments, and takes in what each line names before that line
first runs. An object that it cannot look inside means no replay.
"""

import collections
import contextvars
import functools
import gc
import importlib.util
import logging
import sys
import threading
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from typing import Any

import torch

from ...._targets import TARGETS
from ..errors import UnreplayableError
from . import purity
from .bytecode import Chain, Line, attributes_of_free
from .guards import ABSENT, GuardWriter, Path, Read, Source, Test, path_text

# Every call checks them all again.
MAX_WORDS = 200_000
TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter)

_CACHED_FUNCTION = type(functools.cache(len))
# An idle module has a dozen of these, all empty.
_MODULE_HOOKS = frozenset(name for name in vars(torch.nn.Module()) if name.startswith("_"))
# The native state of each kind of object that is not a container.
_FIELDS: dict[type, tuple[str, ...]] = {
    collections.defaultdict: ("default_factory",),
    collections.deque: ("maxlen",),
    slice: ("start", "stop", "step"),
    property: ("fget", "fset", "fdel"),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    types.MethodType: ("__func__", "__self__"),
    types.CellType: ("cell_contents",),
    functools.partial: ("func", "args", "keywords"),
}
_CONTENTS: dict[type, Callable[[Any], Any]] = {
    set: lambda members: tuple(set.__iter__(members)),
    frozenset: lambda members: tuple(frozenset.__iter__(members)),
    collections.deque: lambda members: tuple(collections.deque.__iter__(members)),
    collections.OrderedDict: lambda members: tuple(collections.OrderedDict.__iter__(members)),
    types.MappingProxyType: lambda proxy: gc.get_referents(proxy)[0],
    contextvars.ContextVar: contextvars.ContextVar.get,
    weakref.ref: weakref.ref.__call__,
    threading.local: lambda local: threading.local.__getattribute__(local, "__dict__"),
    int: int.__int__,
    float: float.__float__,
    str: str.__str__,
}
_WITH_ATTRIBUTES = (types.SimpleNamespace, functools.partial)
_REMADE = (tuple, slice, types.MethodType, types.MappingProxyType)
"""Their identity means nothing."""


class Transparent:
    """Ours, and only passes a call on to its ``function``, if it has one."""

    function: Any = None


class _Spelled(str):
    """An attribute's name that counts only where the code spells it out."""


class State:
    def __init__(self, root: tuple[Any, tuple[Any, ...], dict[str, Any]]) -> None:
        self.writer = GuardWriter(root)
        self.sources: dict[int, Source] = {}
        """Of the objects that were reached, by their ids."""
        self.caches: list[tuple[Any, int, Path]] = []
        """Each memoised function, and how often it had missed."""
        self._queue: deque[tuple[Any, ...]] = deque()
        self._names: set[str] = set()
        self._strings: set[str] = set()
        self._computes_names = False
        self._computable: set[str] = set()
        self._waiting: dict[str, list[tuple[Any, ...]]] = defaultdict(list)
        """What to look at once the code names an attribute."""
        self._modules: list[tuple[dict[str, Any], Path]] = []
        """The namespaces of modules that the code holds as values."""
        self._items: set[tuple[int, Any, bool]] = set()
        self._functions: dict[int, list[tuple[Any, ...]]] = defaultdict(list)
        self._native_base: Callable[[type], type] = functools.cache(purity.native_base)
        self._entered: set[int] = set()
        self._varying: dict[int | str, Source] = {}

    def begin(self, varying: Collection[int | str]) -> None:
        """``varying`` arguments are guarded by their type alone."""
        writer = self.writer
        function, args, kwargs = writer.loaded[0]
        writer.read(Read.SEQUENCE, 0, 3, "the call", "", ())
        self._test(function, "self" if isinstance(function, torch.nn.Module) else "the function")
        positional = writer.load(Test.TYPED, args, "args")
        named = writer.load(Test.TYPED, kwargs, "kwargs")
        writer.read(Read.SEQUENCE, positional, len(args), "args", "[{}]", range(len(args)))
        for key, value in enumerate(args):
            self._test_argument(key, value, varying, ("args", "[{}]", key))
        writer.read(Read.DICT, named, len(kwargs), "kwargs", "[{!r}]", list(kwargs))
        for name, value in kwargs.items():
            writer.test(Test.EQUALS, name)
            self._test_argument(name, value, varying, ("kwargs", "[{!r}]", name))
        self._queue.append((self._class, torch.nn.Parameter))
        self._drain()

    def guard_setting(self, name: str, getter: Callable[[], Any]) -> None:
        if (0, id(getter), False) not in self._items:
            self._items.add((0, id(getter), False))
            self.writer.read(Read.SETTING, ~self.writer.constant(getter), 0, name, "", ())
            self.writer.test(Test.EQUALS, getter())

    def guard_attribute(self, owner: Any, name: str) -> None:
        source = self.sources[id(owner)]
        self._attribute(source, owner, name, self.writer.loaded_paths[source])
        self._drain()

    def enter(self, code: types.CodeType) -> None:
        """A function is about to run, so its closure and its defaults count."""
        self._entered.add(id(code))
        self._queue += self._functions.pop(id(code), ())
        self._drain()

    def before_line(self, line: Line, frame: types.FrameType) -> None:
        for chain in line.chains:
            self._follow(chain, frame)
        # Module.__getattr__ takes only three known items of its `__dict__`.
        is_modules = frame.f_globals is vars(torch.nn.modules.module)
        for name in line.attributes:
            if not (is_modules and name == "__dict__"):
                self._name(name)
        self._drain()

    def _drain(self) -> None:
        queue = self._queue
        while queue:
            method, *arguments = queue.popleft()
            method(*arguments)
            if len(self.writer.code) > MAX_WORDS:
                raise UnreplayableError("it can reach too many objects to check them at each call")

    def _test_argument(self, key: Any, value: Any, varying: Collection[Any], path: Path) -> None:
        if key in varying:
            self._varying[key] = self.writer.load(Test.TYPED, value, path)
        else:
            self._test(value, path)

    def _test(self, value: Any, path: Path, name: str | None = None) -> None:
        """Writes the test of one value. ``name`` is that of the attribute which holds it."""
        writer, kind = self.writer, type(value)
        if value is None or kind is bool or value is ABSENT:
            writer.test(Test.IS, value)
        elif kind in purity.VALUE_TYPES or (kind is tuple and _is_flat(value)):
            writer.test(Test.EQUALS, value)
            if kind is str:
                self._strings.add(value)
        elif (source := self.sources.get(id(value), -1)) >= 0:
            writer.same(source)
        elif kind in (dict, list, tuple):
            self._load(value, path, self._container)
        elif kind in TENSOR_TYPES:
            self._load(value, path, self._tensor)
        elif kind is types.FunctionType and value.__closure__:  # It may hold a model.
            self._load(value, path, self._closure)
        else:
            self._test_rarer(value, path, name)

    def _test_key(self, key: Any, path: Path) -> None:
        if issubclass(type(key), type):  # A table by class, whose keys are not called.
            self.writer.test(Test.IS, key)
        else:
            self._test(key, path)

    def _test_rarer(self, value: Any, path: Path, name: str | None) -> None:
        writer, kind = self.writer, type(value)
        if kind is types.FunctionType:
            self._fix(value, self._function, ~writer.constant(value), value, path)
        elif issubclass(kind, types.ModuleType):
            self._fix(value, self._module, value)
        elif issubclass(kind, type) and purity.is_pure_class(value):
            self._fix(value, self._class, value)
        elif kind is _CACHED_FUNCTION:
            self._fix(value, self._cached_function, value, path)
        elif issubclass(kind, logging.Logger):
            self._fix(value, self._logger, value, path)
        elif issubclass(kind, Transparent):
            self._load(value, path, self._transparent)
        elif purity.is_constant(value):
            self._fix(value, self._class, kind)
        elif purity.is_native_function(value):
            self._test_native(value, path, name)
        elif not issubclass(kind, type) and self._native_base(kind) in purity.OPEN_TYPES:
            self._load(value, path, self._instance)
        else:
            self._test_opaque(value, path, name)

    def _test_native(self, function: Any, path: Path, name: str | None) -> None:
        owner = getattr(function, "__self__", None)
        if setting := purity.setting_behind(function):
            self._fix(function, self.guard_setting, f"{function.__name__}()", setting)
        elif type(owner) in (dict, list, set, str, torch.Tensor):
            self._load(function, path, self._bound_native)
        elif purity.is_pure_function(function):
            self.writer.test(Test.IS, function)
        else:
            self._test_opaque(function, path, name)

    def _test_opaque(self, value: Any, path: Path, name: str | None) -> None:
        self.writer.load(Test.TYPED, value, path)
        if name is None:
            _refuse(value, path)
        else:
            self._when_named(name, _refuse, value, path)

    def _load(self, value: Any, path: Path, then: Callable[..., None]) -> None:
        if type(value) in _REMADE or purity.is_native_function(value):
            source = self.writer.load(Test.TYPED, value, path)
        else:
            source = self.sources[id(value)] = self.writer.load(Test.DISTINCT, value, path)
        self._queue.append((then, source, value, path))

    def _fix(self, value: Any, *then: Any) -> None:
        """It is a constant of the guards."""
        self.writer.test(Test.IS, value)
        if id(value) not in self.sources:
            self.sources[id(value)] = ~self.writer.constant(value)
            self._queue.append(then)

    def _when_named(self, name: str, *task: Any) -> None:
        may_be_computed = not (isinstance(name, _Spelled) or name.startswith("__"))
        if name in self._names or (may_be_computed and self._computes_names):
            self._queue.append(task)
            return
        self._waiting[name].append(task)
        if may_be_computed:
            self._computable.add(name)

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

    def _compute_names(self) -> None:
        if not self._computes_names:
            self._computes_names = True
            for name in sorted(self._computable):
                self._queue += self._waiting.pop(name, ())

    def finish(self, varying: Collection[int | str]) -> None:
        """``varying`` are the arguments whose values still do not matter."""
        for key, source in self._varying.items():
            if key not in varying:
                value, path = self.writer.loaded[source], self.writer.loaded_paths[source]
                self._call(source, value, type(value), path)
        # A computed name in one of torch's modules is taken to be a string that was reached.
        for namespace, path in self._modules if self._computes_names else ():
            package = str(namespace.get("__name__")).partition(".")[0]
            if namespace is not sys.modules and package not in ("torch", "math", "operator"):
                raise UnreplayableError(f"it may read any attribute of the module {package}")
            for name in self._strings & namespace.keys():
                if not isinstance(namespace[name], types.ModuleType) or name in TARGETS:
                    self._module_member(namespace, name, path)
        self._drain()

    def _follow(self, chain: Chain, frame: types.FrameType) -> None:
        name, path = chain.root, chain.root
        if chain.import_level is not None:
            relative = "." * chain.import_level + name
            name = importlib.util.resolve_name(relative, frame.f_globals.get("__package__"))
            namespace: dict[str, Any] = sys.modules
        elif name in frame.f_globals:
            namespace = frame.f_globals
        else:
            self._item(frame.f_globals, name, path)
            namespace = frame.f_builtins
        if name in purity.COMPUTED_ACCESS and name != "format":
            self._compute_names()
        self._walk(namespace, name, chain.attributes, path)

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
        if (id(namespace), key, is_passed) in self._items:
            return
        self._items.add((id(namespace), key, is_passed))
        writer, value = self.writer, dict.get(namespace, key, ABSENT)
        writer.read(Read.ITEM, ~writer.constant(namespace), writer.constant(key), path, "", ())
        if is_passed:
            writer.test(Test.IS, value)
        elif value is sys.modules:
            self._fix(value, self._namespace, value, path)
        else:
            self._test(value, path)

    def _attribute(self, source: Source, owner: Any, name: str, path: Path) -> None:
        try:
            value = getattr(owner, name)
        except AttributeError:
            value = ABSENT
        path = (path, ".{}", name)
        self.writer.read(Read.ATTRIBUTE, source, self.writer.constant(name), path, "", ())
        self._test(value, path)

    def _call(
        self, source: Source, owner: Any, function: Any, path: Path, name: str | None = None
    ) -> None:
        try:
            value = function(owner)
        except (AttributeError, LookupError, ValueError):  # The last is an empty cell's.
            value = ABSENT
        self.writer.read(Read.CALL, source, self.writer.constant(function), path, "", ())
        self._test(value, path, name)

    def _container(self, source: Source, value: Any, path: Path) -> None:
        if isinstance(value, dict):
            keys = list(map(_label, dict.keys(value)))
            self.writer.read(Read.DICT, source, len(keys), path, "[{!r}]", keys)
            for label, (key, member) in zip(keys, dict.items(value), strict=True):
                self._test_key(key, path)
                self._test(member, (path, "[{!r}]", label))
        else:
            members = list((list if isinstance(value, list) else tuple).__iter__(value))
            self.writer.read(Read.SEQUENCE, source, len(members), path, "[{}]", range(len(members)))
            for number, member in enumerate(members):
                self._test(member, (path, "[{}]", number))

    def _instance(self, source: Source, value: Any, path: Path) -> None:
        kind = type(value)
        base = self._native_base(kind)
        self._class(kind)
        if issubclass(base, dict | list | tuple):
            self._container(source, value, path)
        is_in_order = base is collections.OrderedDict and dict.__len__(value) < 2
        if base in (set, frozenset):
            self._set(source, _CONTENTS[base], value, path)
        elif base in _CONTENTS and not is_in_order:
            self._call(source, value, _CONTENTS[base], path)
        for name in _FIELDS.get(base, ()):
            self._call(source, value, vars(base)[name].__get__, (path, ".{}", name))
        for ancestor in kind.__mro__:
            if "__slots__" in vars(ancestor):
                for name, slot in vars(ancestor).items():
                    if type(slot) is types.MemberDescriptorType:
                        self._call(source, value, slot.__get__, (path, ".{}", name), name)
        is_subclass = base is not kind and base is not threading.local
        if kind.__dictoffset__ and (is_subclass or base in _WITH_ATTRIBUTES):
            self._attributes(source, value, path)

    def _set(self, source: Source, listed: Callable[[Any], Any], value: Any, path: Path) -> None:
        writer, members = self.writer, listed(value)
        writer.read(Read.CALL, source, writer.constant(listed), path, "", ())
        writer.read(
            Read.SEQUENCE, writer.load(Test.TYPED, members, path), len(members), path, "", ()
        )
        for member in members:
            self._test_key(member, path)

    def _attributes(self, source: Source, value: Any, path: Path) -> None:
        writer, members = self.writer, object.__getattribute__(value, "__dict__")
        writer.read(Read.NAMESPACE, source, 0, path, "", ())
        if id(members) in self.sources:
            self._test(members, path)
            return
        source = self.sources[id(members)] = writer.load(Test.DISTINCT, members, path)
        writer.read(Read.DICT, source, len(members), path, ".{}", list(map(_label, members)))
        is_library = purity.is_library_class(type(value))
        bookkeeping = _MODULE_HOOKS if issubclass(type(value), torch.nn.Module) else ()
        for name, member in members.items():
            if type(name) is not str:
                raise UnreplayableError(f"{path_text(path)} has an attribute that is not a name")
            writer.test(Test.EQUALS, name)
            if name in bookkeeping and isinstance(member, dict | set) and not member:
                writer.test(Test.EMPTY, type(member))
            else:
                self._test(member, (path, ".{}", name), _Spelled(name) if is_library else name)

    def _named_attributes(self, source: Source, value: Any, path: Path) -> None:
        """Libraries hang much on tensors and functions, of which a call reads little."""
        writer, members = self.writer, vars(value)
        writer.read(Read.NAMESPACE, source, 0, path, "", ())
        if not members:
            writer.test(Test.EMPTY, dict)
            return
        source = writer.load(Test.TYPED, members, path)
        writer.read(Read.DICT, source, len(members), path, ".{}", list(members))
        for name in members:
            writer.test(Test.EQUALS, name)
            writer.test(Test.ANY, None)
            self._when_named(name, self._member, source, members, name, path)

    def _member(self, source: Source, members: dict[str, Any], name: str, path: Path) -> None:
        path = (path, ".{}", name)
        self.writer.read(
            Read.ITEM, source, self.writer.constant(sys.intern(str.__str__(name))), path, "", ()
        )
        self._test(members.get(name, ABSENT), path, name)

    def _tensor(self, source: Source, tensor: torch.Tensor, path: Path) -> None:
        self._named_attributes(source, tensor, path)

    def _transparent(self, source: Source, ours: Transparent, path: Path) -> None:
        if ours.function is not None:
            self._attribute(source, ours, "function", path)

    def _bound_native(self, source: Source, method: Any, path: Path) -> None:
        self._attribute(source, method, "__name__", path)
        self._attribute(source, method, "__self__", path)

    def _closure(self, source: Source, function: types.FunctionType, path: Path) -> None:
        self._attribute(source, function, "__code__", path)
        writer = self.writer
        writer.read(Read.ATTRIBUTE, source, writer.constant("__globals__"), path, "", ())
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
            writer.read(Read.ATTRIBUTE, source, writer.constant("__closure__"), path, "", ())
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
        self.writer.read(
            Read.ATTRIBUTE, source, self.writer.constant("cell_contents"), path, "", ()
        )
        self._test((*gc.get_referents(cell), ABSENT)[0], path)

    def _module_cell(self, source: Source, cell: Any, name: str, chains: Any) -> None:
        """An enclosing function has imported it."""
        self.writer.read(
            Read.ATTRIBUTE, source, self.writer.constant("cell_contents"), name, "", ()
        )
        self.writer.test(Test.IS, module := cell.cell_contents)
        for first, *rest in chains:
            self._when_named(
                _Spelled(first), self._walk, vars(module), first, rest, f"{name}.{first}"
            )

    def _class(self, kind: type) -> None:
        if (id(kind), "class", False) in self._items or purity.is_native_class(kind):
            return
        self._items.add((id(kind), "class", False))
        writer, path = self.writer, kind.__name__
        writer.read(
            Read.ATTRIBUTE, ~writer.constant(kind), writer.constant("__mro__"), path, "", ()
        )
        writer.test(Test.IS, kind.__mro__)
        members = gc.get_referents(vars(kind))[0]
        source, is_library = ~writer.constant(members), purity.is_library_class(kind)
        writer.read(Read.DICT, source, len(members), path, ".{}", list(members))
        for name, member in members.items():
            writer.test(Test.IS, name)
            writer.test(Test.IS, member)
            self._class_member(source, members, _Spelled(name) if is_library else name, path)
        for other in (*kind.__mro__[1:], type(kind)):
            self._class(other)

    def _class_member(self, source: Source, members: dict[str, Any], name: str, path: Path) -> None:
        """Python calls special methods with no name in the code."""
        member = members[name]
        parts = [member]
        if type(member) in (property, classmethod, staticmethod):
            parts = [getattr(member, field) for field in _FIELDS[type(member)]]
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
        elif (id(namespace), "size", True) not in self._items:
            # One check stands for all the names that it lacks.
            self._items.add((id(namespace), "size", True))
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

    def _logger(self, logger: logging.Logger, path: Path) -> None:
        """Only whether it is silent. To emit a record reads the clock, which is refused."""
        self._class(type(logger))
        for name in ("disabled", "_cache"):
            self._attribute(~self.writer.constant(logger), logger, name, path)


def _refuse(value: Any, path: Path) -> None:
    what = "native code" if callable(value) else f"a {type(value).__name__}"
    raise UnreplayableError(f"{path_text(path)} is {what}, which is not known to be pure")


def _is_flat(members: tuple[Any, ...]) -> bool:
    return all(member is None or type(member) in (int, float, bool) for member in members)


def _is_plain_member(module: Any, name: str) -> bool:
    return type(module) is types.ModuleType and name != "__dict__"


def _holds_module(cell: types.CellType) -> bool:
    return [type(held) for held in gc.get_referents(cell)] == [types.ModuleType]


def _label(key: Any) -> Any:
    """What a report calls it. The key itself could keep a model alive."""
    return key if type(key) in (str, int) else ...
