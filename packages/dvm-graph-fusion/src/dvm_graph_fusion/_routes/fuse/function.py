"""``fuse(function)``: finds the recording for a call, or makes one."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from ... import _compat
from ..._ledger import LEDGER
from ..._targets import TARGETS
from .. import overlap
from ..switch import SWITCH, current_options
from .recorder import UnrecordableError
from .recording import Recording
from .surroundings import Surroundings
from .varying import Numbers, Slot

Function = TypeVar("Function", bound=Callable[..., Any])

MAX_SIGNATURES = 256
MAX_VALUES = 32

_UNSEEN: Any = object()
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


class _Replay(NamedTuple):
    run: Callable[[list[torch.Tensor]], Any]
    others: list[torch.Tensor | Slot]
    """Its inputs after the tensor arguments: those that the function reached for, and numbers."""
    overlaps: Callable[[Sequence[Any]], bool] | None


@dataclass
class _Family:
    """The recordings for one signature, which differ in the values of its numbers."""

    first_numbers: dict[int, str]
    varying: tuple[int, ...] = ()
    """Numbers that are arguments of the kernels, so any value will do."""
    may_vary: bool = True
    runs: dict[Hashable, _Replay | None] = field(default_factory=dict)

    def key(self, numbers: dict[int, str]) -> Hashable:
        return self.varying, *[text for n, text in numbers.items() if n not in self.varying]


class _Fused:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name = getattr(function, "__qualname__", type(function).__name__)
        self.families: dict[Hashable, _Family] = {}
        self.lock = threading.Lock()
        self.surroundings: Surroundings | None = None

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs or not _SIMPLE.issuperset(map(type, args)):
            leaves, structure = tree_flatten((args, kwargs))
        else:
            leaves, structure = list(args), None
        around = self.surroundings
        if around is None or not around.is_current():
            around = self.surroundings = Surroundings(self.function)
        if around.is_too_large:
            return self._eagerly("it can reach too many values to watch them", args, kwargs)
        signature = [structure, SWITCH.options, around.key, *_compat.eager_state(TARGETS)]
        signature += [tensor.requires_grad for tensor in around.tensors]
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
            family = _Family(numbers, may_vary=not around.inspects_types)
            self._remember(self.families, key, family, MAX_SIGNATURES)
        replay = family.runs.get(family.key(numbers), _UNSEEN)
        if replay is _UNSEEN:
            replay = self._record(family, leaves, structure, numbers)
            self._remember(family.runs, family.key(numbers), replay, MAX_VALUES)
            around.accept_growth()
        if replay is None:
            return self.function(*args, **kwargs)

        for other in replay.others:
            tensor = other.tensor(leaves) if isinstance(other, Slot) else other
            if tensor is None:
                return self._eagerly("arithmetic on a number went otherwise", args, kwargs)
            tensors.append(tensor)
        if replay.overlaps and replay.overlaps(tensors):
            return self._eagerly(overlap.REASON, args, kwargs)
        return replay.run(tensors)

    def _eagerly(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        LEDGER.declined(self.name, f"ran eagerly: {reason}")
        return self.function(*args, **kwargs)

    def _remember(self, cache: dict[Hashable, Any], key: Hashable, value: Any, limit: int) -> None:
        with self.lock:
            cache[key] = value
            if len(cache) > limit:
                del cache[next(iter(cache))]

    def _record(
        self, family: _Family, leaves: list[Any], structure: Any, numbers: dict[int, str]
    ) -> _Replay | None:
        stand_ins = Numbers(leaves)
        try:
            recording = self._recording(stand_ins, structure, ())
        except UnrecordableError as reason:
            LEDGER.declined(self.name, f"ran eagerly: {reason}")
            return None
        changed = {n for n, text in numbers.items() if text != family.first_numbers[n]}
        varying = tuple(sorted(changed.union(family.varying))) if family.may_vary else ()
        if varying:
            general = self._generalised(recording, stand_ins, structure, varying)
            family.may_vary = general is not None
            recording = general or recording
        family.varying = varying if family.may_vary else ()

        slots = dict(zip(map(id, stand_ins.tensors), stand_ins.slots, strict=True))
        others = [slots.get(id(tensor), tensor) for tensor in recording.captured]
        example = [leaf for leaf in leaves if type(leaf) in _TENSORS] + recording.captured
        overlaps = overlap.overlap_check(example, recording.written) if recording.written else None
        return _Replay(recording.compile(current_options()), others, overlaps)

    def _generalised(
        self, plain: Recording, stand_ins: Numbers, structure: Any, varying: tuple[int, ...]
    ) -> Recording | None:
        """A recording with stand-ins for some numbers, if the function did just the same."""
        try:
            general = self._recording(stand_ins, structure, varying)
        except Exception:  # The function ran with the numbers themselves, so a stand-in broke it.
            return None
        is_same = (general.structure, general.steps) == (plain.structure, plain.steps)
        is_same = is_same and all(map(_agree, general.example, plain.example))
        return general if is_same and not stand_ins.was_observed else None

    def _recording(self, stand_ins: Numbers, structure: Any, varying: tuple[int, ...]) -> Recording:
        leaves = stand_ins.leaves
        places = [n for n, leaf in enumerate(leaves) if type(leaf) in _TENSORS]

        def call(tensors: list[torch.Tensor]) -> Any:
            given = dict(enumerate(leaves)) | dict(zip(places, tensors, strict=True))
            given |= {position: stand_ins.stand_in(position) for position in varying}
            flat = list(given.values())
            args, kwargs = (flat, {}) if structure is None else tree_unflatten(flat, structure)
            return self.function(*args, **kwargs)

        return Recording(call, [leaves[n] for n in places])


def _kind_of(value: Any) -> str:
    return "tensor without plain memory" if type(value) in _TENSORS else type(value).__name__


def _agree(general: Any, plain: Any) -> bool:
    if not (isinstance(general, torch.Tensor) and isinstance(plain, torch.Tensor)):
        return type(general) is type(plain) and general == plain
    if (general.shape, general.dtype, general.device) != (plain.shape, plain.dtype, plain.device):
        return False
    steps = 4 * torch.finfo(plain.dtype).eps if plain.is_floating_point() else 0
    return plain.is_meta or torch.allclose(general, plain, steps, steps, equal_nan=True)
