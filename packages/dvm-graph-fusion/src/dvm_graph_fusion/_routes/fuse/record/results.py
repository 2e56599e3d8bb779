"""Builds a call's result anew at each replay, round that replay's tensors."""

import collections
import enum
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..errors import UnreplayableError
from . import purity
from .guards import Source, picker
from .objects import TENSOR_TYPES

Step = tuple[int, Callable[..., Any], Callable[[Sequence[Any]], Sequence[Any]]]
"""Where a value goes, what makes it, and what picks its arguments."""


def _fill_dict(target: Any, *items: Any) -> None:
    ordered = isinstance(target, collections.OrderedDict)
    set_item: Any = (collections.OrderedDict if ordered else dict).__setitem__
    for key, value in zip(items[::2], items[1::2], strict=True):
        set_item(target, key, value)


def _fill_attributes(target: Any, names: tuple[str, ...], *values: Any) -> None:
    object.__getattribute__(target, "__dict__").update(zip(names, values, strict=True))


def _fill_list(target: Any, *members: Any) -> None:
    list.extend(target, members)


def _make_tuple(kind: Any, *members: Any) -> Any:
    return kind(members) if purity.is_native_class(kind) else tuple.__new__(kind, members)


_MUTABLE = (object, dict, collections.OrderedDict, list, types.SimpleNamespace)


class Template:
    def __init__(self, result: Any, sources: Mapping[int, Source], tensors: list[Any]) -> None:
        """``sources`` has what existed before the call. The new tensors are put in ``tensors``."""
        self.constants: list[Any] = [None]
        self.sources: list[Source] = []
        """Of the objects that it returns and did not make."""
        self._loaded: list[int] = []
        self._tensors: list[int] = []
        self._steps: list[Step] = []
        self._result = _Planner(self, sources, tensors).slot(result)

    def build(self, loaded: Sequence[Any], tensors: Sequence[torch.Tensor]) -> Any:
        if self._tensors == [self._result] and not self._steps:
            return tensors[0]
        slots = self.constants.copy()
        for slot, value in zip(self._loaded, loaded, strict=True):
            slots[slot] = value
        for slot, tensor in zip(self._tensors, tensors, strict=True):
            slots[slot] = tensor
        for slot, make, pick in self._steps:
            slots[slot] = make(*pick(slots))
        return slots[self._result]


class _Planner:
    def __init__(
        self, template: Template, sources: Mapping[int, Source], tensors: list[Any]
    ) -> None:
        self.template, self.sources, self.tensors = template, sources, tensors
        self.slots: dict[int, int] = {}

    def slot(self, value: Any) -> int:
        if id(value) in self.slots:
            return self.slots[id(value)]
        kind, source = type(value), self.sources.get(id(value))
        if source is not None and source >= 0:
            self.template._loaded.append(self._reserve(value))
            self.template.sources.append(source)
        elif source is not None or _is_immutable(value):
            return self._constant(value)
        elif kind in TENSOR_TYPES:
            self.template._tensors.append(self._reserve(value))
            self.tensors.append(value)
            self._attributes(value)
        else:
            self._new_object(value)
        return self.slots[id(value)]

    def _new_object(self, value: Any) -> None:
        kind = type(value)
        base: Any = None if issubclass(kind, type) else purity.native_base(kind)
        if base is tuple:
            members = [self.slot(member) for member in tuple.__iter__(value)]
            self._step(self._reserve(value), _make_tuple, self._constant(kind), *members)
        elif base in _MUTABLE and not hasattr(kind, "__del__") and self._is_known(kind):
            self._step(self._reserve(value), base.__new__, self._constant(kind))
        else:
            raise UnreplayableError(f"it returns a new {kind.__name__}, which cannot be rebuilt")
        slot = self.slots[id(value)]
        if issubclass(base, dict):
            items = [self.slot(part) for item in base.items(value) for part in item]
            self._step(0, _fill_dict, slot, *items)
        elif base is list:
            self._step(0, _fill_list, slot, *map(self.slot, list.__iter__(value)))
        if kind.__dictoffset__:
            self._attributes(value)
        for ancestor in kind.__mro__:
            for field in vars(ancestor).values() if "__slots__" in vars(ancestor) else ():
                if type(field) is types.MemberDescriptorType and hasattr(value, field.__name__):
                    self._step(0, field.__set__, slot, self.slot(field.__get__(value)))

    def _attributes(self, value: Any) -> None:
        if members := object.__getattribute__(value, "__dict__"):
            names, values = self._constant(tuple(members)), map(self.slot, members.values())
            self._step(0, _fill_attributes, self.slots[id(value)], names, *values)

    def _is_known(self, kind: type) -> bool:
        """A class that the call defined is another at each call."""
        return id(kind) in self.sources or "<locals>" not in kind.__qualname__

    def _reserve(self, value: Any) -> int:
        self.slots[id(value)] = self._constant(None)
        return self.slots[id(value)]

    def _constant(self, value: Any) -> int:
        self.template.constants.append(value)
        return len(self.template.constants) - 1

    def _step(self, slot: int, make: Callable[..., Any], *arguments: int) -> None:
        self.template._steps.append((slot, make, picker(arguments)))


def _is_immutable(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, type):
        return "<locals>" not in value.__qualname__
    return (
        kind in purity.VALUE_TYPES
        or issubclass(kind, enum.Enum)
        or (kind is not object and purity.is_constant(value))
    )
