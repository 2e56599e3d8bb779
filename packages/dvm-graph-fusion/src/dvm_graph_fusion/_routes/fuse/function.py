"""``fuse(function)``: finds the recording for a call, or makes one."""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.weak import WeakIdRef

from ... import _compat
from ..._ledger import LEDGER
from ..._targets import TARGETS
from ..switch import SWITCH, current_options
from .recording import Recording, UnrecordableError

Function = TypeVar("Function", bound=Callable[..., Any])

MAX_SIGNATURES = 256
MAX_VALUES = 32

_TENSORS = (torch.Tensor, torch.nn.Parameter)
_NUMBERS = (float, int)
_SIMPLE = {*_TENSORS, *_NUMBERS, bool, str, type(None), torch.dtype, torch.device}


def fuse(function: Function) -> Function:
    """Run a plain function of tensors and numbers as fused kernels, with autograd.

    The function is recorded once for each new signature, so it must not depend on the values in
    its tensors, and its Python side effects do not happen at every call.
    """
    if not callable(function) or isinstance(function, torch.nn.Module):
        raise TypeError(
            f"fuse() takes a plain function, not {type(function).__name__}; "
            'for a module use torch.compile(backend="dvm")'
        )
    fused = _Fused(function)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _compat.is_transforming():
            return function(*args, **kwargs)
        return fused.call(args, kwargs)

    return cast(Function, wrapper)


@dataclass
class _Family:
    """The recordings for one signature, which differ in the values of its numbers."""

    first_numbers: dict[int, str]
    varying: tuple[int, ...] = ()
    """Numbers that are passed as zero-dimensional tensors, so any value will do."""
    may_vary: bool = True
    runs: dict[Hashable, Callable[..., Any] | None] = field(default_factory=dict)

    def key(self, numbers: dict[int, str]) -> Hashable:
        return self.varying, *[text for n, text in numbers.items() if n not in self.varying]


class _Fused:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name = getattr(function, "__qualname__", type(function).__name__)
        self.families: dict[Hashable, _Family] = {}
        self.lock = threading.Lock()
        self.writes_inputs = False

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs or not _SIMPLE.issuperset(map(type, args)):
            leaves, structure = tree_flatten((args, kwargs))
        else:
            leaves, structure = list(args), None
        signature = [
            structure,
            SWITCH.options,
            *_compat.eager_state(TARGETS),
            *self._free_variables(),
        ]
        tensors, numbers = [], {}
        for position, leaf in enumerate(leaves):
            if type(leaf) in _TENSORS and _compat.has_plain_memory(leaf):
                tensors.append(leaf)
                signature += leaf.shape, leaf.stride(), leaf.dtype, leaf.device, leaf.requires_grad
            elif type(leaf) in _NUMBERS:
                numbers[position] = repr(leaf)  # tells 0.0 from -0.0, and NaN equals itself
                signature.append(type(leaf))
            elif type(leaf) in _SIMPLE and type(leaf) not in _TENSORS:
                signature.append(leaf)
            else:
                return self._eagerly(f"an argument is a {_kind_of(leaf)}", args, kwargs)

        family = self.families.get(key := tuple(signature))
        if family is None:
            family = _Family(numbers)
            self._remember(self.families, key, family, MAX_SIGNATURES)
        values = family.key(numbers)
        run = family.runs.get(values, self)
        if run is self:
            values, run = self._record(family, leaves, structure, numbers)
            self._remember(family.runs, values, run, MAX_VALUES)
        if run is None:
            return self.function(*args, **kwargs)
        if self.writes_inputs and len({t.untyped_storage()._cdata for t in tensors}) < len(tensors):
            return self._eagerly("it writes to inputs that share memory", args, kwargs)
        return run(tensors + [_as_tensor(leaves[position]) for position in values[0]])  # type: ignore[index,operator]

    def _eagerly(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        LEDGER.declined(self.name, f"ran eagerly: {reason}")
        return self.function(*args, **kwargs)

    def _remember(self, cache: dict[Hashable, Any], key: Hashable, value: Any, limit: int) -> None:
        with self.lock:
            cache[key] = value
            if len(cache) > limit:
                del cache[next(iter(cache))]

    def _free_variables(self) -> list[Any]:
        """Numbers and tensors that the function names, so that rebinding one records it again."""
        function = self.function
        if not isinstance(function, types.FunctionType):
            return []
        values = [function.__globals__.get(name) for name in function.__code__.co_names]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # not assigned yet
                values.append(cell.cell_contents)
        return [
            (WeakIdRef(value), value.requires_grad) if type(value) in _TENSORS else repr(value)
            for value in values
            if value is not None and type(value) in _SIMPLE
        ]

    def _record(
        self, family: _Family, leaves: list[Any], structure: Any, numbers: dict[int, str]
    ) -> tuple[Hashable, Callable[..., Any] | None]:
        try:
            recording = self._recording(leaves, structure, ())
        except UnrecordableError as reason:
            LEDGER.declined(self.name, f"ran eagerly: {reason}")
            return family.key(numbers), None
        changed = {n for n, text in numbers.items() if text != family.first_numbers[n]}
        varying = tuple(sorted(changed.union(family.varying))) if family.may_vary else ()
        if varying:
            general = self._generalised(recording, leaves, structure, varying)
            family.may_vary = general is not None
            recording = general or recording
        family.varying = varying if family.may_vary else ()
        self.writes_inputs |= bool(recording.overwritten)
        return family.key(numbers), recording.compile(current_options())

    def _generalised(
        self, plain: Recording, leaves: list[Any], structure: Any, varying: tuple[int, ...]
    ) -> Recording | None:
        """A recording with tensors for some numbers, if the function treats them the same."""
        try:
            general = self._recording(leaves, structure, varying)
        except (UnrecordableError, AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            return None
        same = general.structure == plain.structure and all(
            map(_agree, general.example, plain.example)
        )
        return general if same else None

    def _recording(self, leaves: list[Any], structure: Any, varying: tuple[int, ...]) -> Recording:
        places = [n for n, leaf in enumerate(leaves) if type(leaf) in _TENSORS]
        tensors = [leaves[n] for n in places] + [_as_tensor(leaves[n]) for n in varying]

        def call(stand_ins: list[torch.Tensor]) -> Any:
            given = dict(enumerate(leaves)) | dict(zip([*places, *varying], stand_ins, strict=True))
            flat = list(given.values())
            args, kwargs = (flat, {}) if structure is None else tree_unflatten(flat, structure)
            return self.function(*args, **kwargs)

        return Recording(call, tensors)


def _as_tensor(number: float) -> torch.Tensor:
    return torch.scalar_tensor(number, dtype=torch.float64, device="cpu")


def _kind_of(value: Any) -> str:
    return "tensor without plain memory" if type(value) in _TENSORS else type(value).__name__


def _agree(general: Any, plain: Any) -> bool:
    if not (isinstance(general, torch.Tensor) and isinstance(plain, torch.Tensor)):
        return type(general) is type(plain) and general == plain
    if (general.shape, general.dtype, general.device) != (plain.shape, plain.dtype, plain.device):
        return False
    steps = 4 * torch.finfo(plain.dtype).eps if plain.is_floating_point() else 0
    return plain.is_meta or torch.allclose(general, plain, steps, steps, equal_nan=True)
