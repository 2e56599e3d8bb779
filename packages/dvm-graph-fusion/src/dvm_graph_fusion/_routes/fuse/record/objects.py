"""Writes the guards of Python's objects, and of all that they hold.

An object that cannot be looked inside means no replay, once the code could have used it.
"""

import abc
import collections
import contextvars
import enum
import functools
import gc
import logging
import sys
import threading
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch

from ..errors import UnreplayableError
from . import purity
from .guards import ABSENT, GuardWriter, Path, Read, Source, Test, path_text
from .settings import rare_settings

# Every call checks them all again.
MAX_WORDS = 200_000
TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter)

# An idle module has a dozen of these, all empty, and a call reads half of them.
MODULE_HOOKS = frozenset(name for name in vars(torch.nn.Module()) if name.startswith("_"))
# The native state of each kind of object that is not a container.
FIELDS: dict[type, tuple[str, ...]] = {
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


class Spelled(str):
    """An attribute's name that counts only where the code spells it out."""


class Objects(abc.ABC):
    def __init__(self, root: Any) -> None:
        self.writer = GuardWriter(root)
        self.sources: dict[int, Source] = {}
        """Of the objects that were reached, by their ids."""
        self._queue: deque[tuple[Any, ...]] = deque()
        """Methods and their arguments. An instruction's tests must end before another begins."""
        self._done: set[tuple[int, Any, bool]] = set()
        self._names: set[str] = set()
        """The attributes that the code has named."""
        self._waiting: dict[str, list[tuple[Any, ...]]] = defaultdict(list)
        """What to look at once it names one."""
        self._computes_names = False
        self._computable: set[str] = set()
        self._strings: set[str] = set()
        self._rare_settings = list(rare_settings())
        self._native_base: Callable[[type], type] = functools.cache(purity.native_base)

    @abc.abstractmethod
    def _test_definition(self, value: Any, path: Path) -> bool:
        """Writes the test of a function, a class or a module, if it is one."""

    @abc.abstractmethod
    def _class(self, kind: type) -> None: ...

    def guard_setting(self, name: str, getter: Callable[[], Any]) -> None:
        if (0, id(getter), False) not in self._done:
            self._done.add((0, id(getter), False))
            self.writer.read(Read.SETTING, ~self.writer.constant(getter), 0, name, "", ())
            self.writer.test(Test.EQUALS, getter())

    def guard_rare_settings(self) -> None:
        """Before anything runs that could read or change one."""
        while self._rare_settings:
            self.guard_setting(*self._rare_settings.pop())

    def guard_attribute(self, owner: Any, name: str) -> None:
        source = self.sources[id(owner)]
        self._attribute(source, owner, name, self.writer.loaded_paths[source])
        self._drain()

    def _drain(self) -> None:
        queue = self._queue
        while queue:
            method, *arguments = queue.popleft()
            method(*arguments)
            if len(self.writer.code) > MAX_WORDS:
                raise UnreplayableError("it can reach too many objects to check them at each call")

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
            self._load(value, path, self._named_attributes)
        elif not self._test_definition(value, path):
            self._test_rarer(value, path, name)

    def _test_rarer(self, value: Any, path: Path, name: str | None) -> None:
        writer, kind = self.writer, type(value)
        if issubclass(kind, logging.Logger):
            self._fix(value, self._logger, value, path)
        elif issubclass(kind, enum.Enum):
            self._fix(value, self._instance, ~writer.constant(value), value, path)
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

    def _test_key(self, key: Any, path: Path) -> None:
        if issubclass(type(key), type):  # A table by class, whose keys are not called.
            self.writer.test(Test.IS, key)
        else:
            self._test(key, path)

    def _test_native(self, function: Any, path: Path, name: str | None) -> None:
        owner = getattr(function, "__self__", None)
        if setting := purity.setting_behind(function):
            self._fix(function, self.guard_setting, f"{function.__name__}()", setting)
        elif type(owner) in (dict, list, set, str, torch.Tensor):
            self._load(function, path, self._bound_native)
        elif purity.is_pure_function(function):
            self.writer.test(Test.IS, function)
            if purity.uses_rare_setting(function):
                self._queue.append((self.guard_rare_settings,))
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
        may_be_computed = not (isinstance(name, Spelled) or name.startswith("__"))
        if name in self._names or (may_be_computed and self._computes_names):
            self._queue.append(task)
            return
        self._waiting[name].append(task)
        if may_be_computed:
            self._computable.add(name)

    def _compute_names(self) -> None:
        if not self._computes_names:
            self._computes_names = True
            for name in sorted(self._computable):
                self._queue += self._waiting.pop(name, ())

    def _attribute(self, source: Source, owner: Any, name: str, path: Path) -> None:
        try:
            value = getattr(owner, name)
        except AttributeError:
            value = ABSENT
        path = (path, ".{}", name)
        self.writer.read_attribute(source, name, path)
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
        for name in FIELDS.get(base, ()):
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
        bookkeeping = MODULE_HOOKS if issubclass(type(value), torch.nn.Module) else ()
        for name, member in members.items():
            if type(name) is not str:
                raise UnreplayableError(f"{path_text(path)} has an attribute that is not a name")
            writer.test(Test.EQUALS, name)
            if name in bookkeeping and isinstance(member, dict | set) and not member:
                self._when_named(
                    Spelled(name), writer.retest, len(writer.code), Test.EMPTY, type(member)
                )
                writer.test(Test.ANY, None)
            else:
                self._test(member, (path, ".{}", name), Spelled(name) if is_library else name)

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

    def _transparent(self, source: Source, ours: Transparent, path: Path) -> None:
        if ours.function is not None:
            self._attribute(source, ours, "function", path)

    def _bound_native(self, source: Source, method: Any, path: Path) -> None:
        self._attribute(source, method, "__name__", path)
        self._attribute(source, method, "__self__", path)

    def _logger(self, logger: logging.Logger, path: Path) -> None:
        """Only whether it is silent. To emit a record reads the clock, which is refused."""
        self._class(type(logger))
        for name in ("disabled", "_cache", "level", "parent", "propagate"):
            self._attribute(~self.writer.constant(logger), logger, name, path)


def _refuse(value: Any, path: Path) -> None:
    what = "native code" if callable(value) else f"a {type(value).__name__}"
    raise UnreplayableError(f"{path_text(path)} is {what}, which is not known to be pure")


def _is_flat(members: tuple[Any, ...]) -> bool:
    return all(member is None or type(member) in (int, float, bool) for member in members)


def _label(key: Any) -> Any:
    """What a report calls it. The key itself could keep a model alive."""
    return key if type(key) in (str, int) else ...
