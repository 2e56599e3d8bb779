"""The native functions and classes that are known to be pure. All others mean no replay."""

import abc
import builtins
import collections
import contextvars
import dataclasses
import functools
import inspect
import itertools
import math
import operator
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .... import _compat

_BUILTINS = """
abs all any ascii bin callable chr delattr dir divmod format getattr hasattr hash hex isinstance
issubclass iter len max min next oct ord pow repr round setattr sorted sum vars __build_class__
""".split()  # noqa: SIM905
# They make a tensor round the dispatcher, or tell of its memory.
_IMPURE_OPERATIONS = ("from_numpy", "frombuffer", "from_file", "asarray")

# With these, code reaches objects by a way that has no name in it.
REFLECTIVE_NAMES = frozenset(
    {"__globals__", "__builtins__", "__subclasses__", "__closure__", "tb_frame", "gi_frame"}
    | {"__defaults__", "__kwdefaults__"}
)
# With these, it may read any attribute of an object.
COMPUTED_ACCESS = frozenset(
    {
        "getattr",
        "hasattr",
        "setattr",
        "delattr",
        "__setattr__",
        "vars",
        "attrgetter",
        "methodcaller",
        "__dict__",
        "__getattribute__",
    }
    | {"__reduce_ex__", "__reduce__", "__getstate__", "format", "format_map"}
)

# Equal ones are interchangeable.
VALUE_TYPES = frozenset({int, float, str, bytes, range, torch.device, torch.Size})
_IDENTITY_TYPES = frozenset(
    {type(None), bool, complex, object, type(...), type(NotImplemented), re.Pattern}
    | {torch.dtype, torch.layout, torch.memory_format, torch.finfo, torch.iinfo}
    | {types.CodeType, types.GenericAlias, types.UnionType, dataclasses.Field}
    | {types.MemberDescriptorType, types.GetSetDescriptorType, inspect.Signature}
    | {type(vars(abc.ABC)["_abc_impl"])}
    | {operator.itemgetter, type(vars(collections.namedtuple("Pair", "a b"))["a"])}
)
# Their instances have no state but what `state.py` reads.
OPEN_TYPES = frozenset(
    {object, dict, list, tuple, set, frozenset, slice, int, float, str, types.SimpleNamespace}
    | {collections.OrderedDict, collections.defaultdict, collections.deque, types.MappingProxyType}
    | {property, classmethod, staticmethod, types.MethodType, types.CellType, functools.partial}
    | {threading.local, contextvars.ContextVar, weakref.ref}
)
_PURE_MODULES = ("builtins", "collections", "itertools", "operator", "typing", "types", "re")
_DESCRIPTORS = (
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)
_SETTING_ENDINGS = (
    "_enabled",
    "_algorithms",
    "_tf32",
    "_deterministic",
    "_benchmark",
    "_precision",
)
_HEAP_TYPE = 1 << 9


@functools.cache
def _pure_functions() -> set[int]:
    found = [getattr(builtins, name) for name in _BUILTINS]
    found += map(_compat.native_function, _compat.PURE_FUNCTIONS + _compat.RARE_SETTING_FUNCTIONS)
    for module in (math, operator, itertools, *_compat.operation_namespaces()):
        found += [getattr(module, name) for name in dir(module) if name not in _IMPURE_OPERATIONS]
    found += [value for value in vars(torch).values() if _is_operation(value)]
    found += [functools.reduce, sys.intern, sys.getfilesystemencoding, sys.exc_info]
    return {id(function) for function in found if callable(function)}


def _is_operation(value: Any) -> bool:
    if not isinstance(value, types.BuiltinFunctionType) or value.__name__ in _IMPURE_OPERATIONS:
        return False
    return value.__qualname__.startswith("_VariableFunctionsClass.")


def is_pure_function(function: Any) -> bool:
    if isinstance(function, _DESCRIPTORS):
        return is_pure_class(function.__objclass__)
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type):
        return is_pure_class(owner)
    return id(function) in _pure_functions() or _is_operation(function)


def uses_rare_setting(function: Any) -> bool:
    """For a pure function."""
    return function.__name__ in _compat.RARE_SETTING_FUNCTIONS


def is_native_function(value: Any) -> bool:
    return isinstance(value, (types.BuiltinFunctionType, types.MethodWrapperType, *_DESCRIPTORS))


def setting_behind(function: Any) -> Callable[[], Any] | None:
    """For a function that depends on one setting alone, what gives that setting."""
    name = getattr(function, "__name__", "")
    if name in ("_abc_instancecheck", "_abc_subclasscheck"):
        return abc.get_cache_token
    is_getter = name.startswith("_get_") and name.endswith(_SETTING_ENDINGS)
    if (is_getter or name == "get_num_threads") and function is _compat.native_function(name):
        return function
    return None


def is_constant(value: Any) -> bool:
    """Whether it is enough to know that it is the same object."""
    kind = type(value)
    if kind in _IDENTITY_TYPES or issubclass(kind, _compat.operator_types()):
        return True
    if kind.__module__ == "numpy":
        return issubclass(kind, sys.modules["numpy"].generic) and kind.__name__ != "void"
    return kind.__module__ == "typing" or _is_native_enum(kind)


def _is_native_enum(kind: type) -> bool:
    return kind.__module__.startswith("torch.") and "__entries" in vars(kind)


def is_native_class(kind: type) -> bool:
    if not kind.__flags__ & _HEAP_TYPE or _is_native_enum(kind):
        return True
    members = vars(kind)
    if getattr(members.get("__new__"), "__self__", None) is kind:
        return True
    return any(isinstance(m, _DESCRIPTORS) and m.__objclass__ is kind for m in members.values())


def is_library_class(kind: type) -> bool:
    """torch's and Python's own code reach nothing impure by a computed name."""
    package = str(kind.__module__).partition(".")[0]
    if package == "torch":
        return not issubclass(kind, torch.nn.Module)
    return package in sys.stdlib_module_names and kind is not types.SimpleNamespace


def native_base(kind: type) -> type:
    """What holds the state of its instances, apart from their attributes."""
    bases = (base for base in kind.__mro__ if base.__module__ != "typing")
    base = next(base for base in bases if is_native_class(base))
    return tuple if issubclass(base, tuple) else base


def is_pure_class(kind: type) -> bool:
    """Whether to make one and use it depends on nothing but the arguments."""
    if _is_native_enum(kind):
        return True
    base = native_base(kind)
    if base in OPEN_TYPES or base in VALUE_TYPES or base in _IDENTITY_TYPES:
        return True
    if base.__module__ == "numpy":  # Code asks if something is an array, and seldom makes one so.
        return issubclass(base, (sys.modules["numpy"].generic, sys.modules["numpy"].ndarray))
    is_torchs = base in _compat.tensor_classes() or isinstance(base, type(torch.FloatTensor))
    return is_torchs or base.__module__ in _PURE_MODULES
