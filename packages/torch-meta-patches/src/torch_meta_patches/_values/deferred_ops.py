"""Records an op whose inputs are known, so that its results can be worked out later."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .._compat import Op, in_custom_op_stand_in, schema_of, short_name, takes_numbers_as_tensors
from .._dispatch.interception import (
    Arguments,
    Keywords,
    arguments_by_name,
    tensors_in,
    with_numbers_as_tensors,
)
from . import twins
from .twins import Contents, Layout, Step, Twin, UnavailableError, View

_IGNORE_VALUES_OF_SELF = {
    "zeros_like",
    "ones_like",
    "full_like",
    "new_zeros",
    "new_ones",
    "new_full",
}
_OVERWRITE_SELF = {"copy_", "fill_", "zero_"}


class _Facts(NamedTuple):
    written: tuple[str, ...]
    """The arguments that the op writes."""
    unread: frozenset[str]
    """The arguments whose values do not matter."""
    is_random: bool


@dataclass(frozen=True)
class _Shape:
    """An argument of which only the shape and dtype matter."""

    layout: Layout


@dataclass(frozen=True)
class _Target:
    """An argument that is written: what its storage held before, if anything."""

    before: Twin | None
    layout: Layout
    is_read: bool


@functools.cache
def _facts(op: Op) -> _Facts:
    arguments = schema_of(op).arguments
    written = tuple(arg.name for arg in arguments if arg.alias_info and arg.alias_info.is_write)
    unread = {arg.name for arg in arguments if arg.is_out}
    if short_name(op) in _IGNORE_VALUES_OF_SELF | _OVERWRITE_SELF:
        unread.add("self")
    return _Facts(written, frozenset(unread), torch.Tag.nondeterministic_seeded in op.tags)


def record(op: Op, args: Arguments, kwargs: Keywords, result: Any, limit: int) -> None:
    """Bring the twins up to date with an op that has just run."""
    facts = _facts(op)
    named = arguments_by_name(op, args, kwargs)
    written = [t for name in facts.written for t in tensors_in(named.get(name)) if t.is_meta]
    try:
        if facts.is_random or in_custom_op_stand_in():
            raise UnavailableError
        call = _Call(op, named, len(args), limit)
        storages = [t.untyped_storage() for t in tensors_in([*named.values()]) if t.is_meta]
        fresh = {
            position: output
            for position, output in enumerate(tensors_in(result))
            if output.is_meta
            and output.layout == torch.strided
            and not any(output.untyped_storage() is s for s in storages)
        }
        call.outputs = {position: call.small_layout(output) for position, output in fresh.items()}
        if len({id(target.untyped_storage()) for target in written}) != len(written):
            raise UnavailableError
    except UnavailableError:
        for target in written:
            twins.forget(target)
        return
    step = Step(call.run, call.inputs)
    for position, tensor in enumerate([*written, *fresh.values()]):
        twins.attach(tensor, step, position)


class _Call:
    """An op with its tensors replaced by what is known of them."""

    def __init__(self, op: Op, named: Keywords, positional: int, limit: int) -> None:
        self.op, self.positional, self.limit = op, positional, limit
        self.inputs: list[Step] = []
        self.outputs: dict[int, Layout] = {}
        self.stores_by_index = short_name(op) == "index_put_" and not named.get("accumulate")
        self.named = {name: self._capture(name, value) for name, value in named.items()}

    def small_layout(self, tensor: torch.Tensor) -> Layout:
        if tensor.is_conj() or tensor.is_neg():
            raise UnavailableError
        layout = Layout.of(tensor)
        if layout.storage_elements > self.limit:
            raise UnavailableError
        return layout

    def _capture(self, name: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._capture(name, member) for member in value]
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor):
            return value
        facts = _facts(self.op)
        is_read = name not in facts.unread
        if name in facts.written:
            return self._capture_target(value, is_read and not self.stores_by_index)
        if not is_read:
            return _Shape(Layout.of(value))
        if value.is_meta:
            view = twins.view_of(value)
        elif value.layout == torch.strided and value.numel() <= self.limit:
            view = None if twins.is_weight(value) else twins.snapshot(value)
        else:
            view = None
        if view is None:
            raise UnavailableError
        self.inputs.append(view.twin.step)
        return view

    def _capture_target(self, tensor: torch.Tensor, is_read: bool) -> _Target:
        if not tensor.is_meta or twins.is_weight(tensor):
            raise UnavailableError
        layout = self.small_layout(tensor)
        view = twins.view_of(tensor)
        covers_storage = tensor.is_contiguous() and tensor.nbytes == layout.storage_bytes
        replaced = covers_storage and not is_read and not self.stores_by_index
        if view is None or view.twin.uniform or replaced:
            if is_read:
                raise UnavailableError
            return _Target(None, layout, is_read)
        self.inputs.append(view.twin.step)
        return _Target(view.twin, layout, is_read)

    def run(self) -> list[Contents]:
        targets: list[tuple[_Target, Contents]] = []
        named = {name: self._materialise(value, targets) for name, value in self.named.items()}
        args = tuple(named.values())[: self.positional]
        kwargs = dict(list(named.items())[self.positional :])
        if not takes_numbers_as_tensors(self.op):
            args = with_numbers_as_tensors(self.op, args, "cpu")
        if short_name(self.op) == "histc" and not targets and not args[0].is_floating_point():
            args = (args[0].double(), *args[1:])  # CUDA counts integers, but the CPU does not.
        outputs = list(tensors_in(self.op(*args, **kwargs)))
        for target, contents in targets:
            flags = contents.written_flags(target.layout)
            if flags is not None and self.stores_by_index:
                flags[tuple(slice(None) if i is None else i for i in named["indices"])] = True
            elif flags is not None:
                flags.fill_(True)
        fresh = [Contents.holding(outputs[at], layout) for at, layout in self.outputs.items()]
        return [contents for _, contents in targets] + fresh

    def _materialise(self, value: Any, targets: list[tuple[_Target, Contents]]) -> Any:
        if isinstance(value, View):
            return value.read()
        if isinstance(value, list):
            return [self._materialise(member, targets) for member in value]
        if isinstance(value, _Shape):
            element = torch.empty((), dtype=value.layout.dtype, device="cpu")
            return element.expand(value.layout.shape)
        if not isinstance(value, _Target):
            return value
        if value.before is None:
            contents = Contents.blank(value.layout.storage_bytes)
        else:
            if value.is_read:
                View(value.before, value.layout).read()  # Raises if a part was never written.
            contents = value.before.contents().copy()
        targets.append((value, contents))
        return contents.values(value.layout)
