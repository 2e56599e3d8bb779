"""Follows ATen operators on fake tensors, to give each element as a function of its position.

An element is a Python number if it is the same throughout a region, and otherwise an integer
expression in the indices and sizes. Whatever has no rule here is undecided.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx.node import map_aggregate

from .. import _compat
from .._ledger import DeclinedError
from .regions import Region, UndecidedError, as_expression, simplest

Position = tuple[Any, ...]
INDEX_TYPES = (torch.int64, torch.int32)
# Slices and transposes can ask for one tensor at ever more positions.
MAX_STEPS = 2000


@dataclass(frozen=True)
class Elements:
    """A tensor at one moment. ``at`` gives the element at a position within a region."""

    shape: Position
    dtype: torch.dtype
    at: Callable[[Region, Position], Any]

    def broadcast(self, region: Region, position: Position) -> Any:
        own = zip(self.shape, position[len(position) - len(self.shape) :], strict=True)
        return self.at(region, tuple(0 if size == 1 else index for size, index in own))


@dataclass(frozen=True)
class Call:
    """One operator call, with ``Elements`` for its tensors, as read at one position."""

    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    shape: Position
    dtype: torch.dtype
    region: Region
    position: Position

    def argument(self, index: int, name: str, default: Any) -> Any:
        value = self.args[index] if index < len(self.args) else self.kwargs.get(name)
        return default if value is None else value

    def read(self, operand: Any) -> Any:
        if isinstance(operand, Elements):
            return operand.broadcast(self.region, self.position)
        return as_expression(operand)

    def source_at(self, position: Sequence[Any]) -> Any:
        return self.args[0].at(self.region, tuple(position))

    def moved(self, dim: int, index: Any) -> Position:
        position = list(self.position)
        position[dim] = index
        return tuple(position)


class ElementTracer(_compat.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.saw_uninitialised_memory = False
        self._steps = 0
        self._known: dict[int, tuple[torch.Tensor, Elements]] = {}

    def elements(self, tensor: torch.Tensor) -> Elements:
        if id(tensor) in self._known:
            return self._known[id(tensor)][1]
        if not _compat.is_fake(tensor) and tensor.numel() == 1:  # from torch.tensor(number)
            return Elements(_shape(tensor), tensor.dtype, lambda *_: tensor.item())
        return Elements(_shape(tensor), tensor.dtype, _undecided)

    def _described(self, argument: Any) -> Any:
        return self.elements(argument) if isinstance(argument, torch.Tensor) else argument

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands, keywords = map_aggregate((args, kwargs), self._described)
        if _compat.is_random(op):
            raise DeclinedError("the mask is random")
        result = op(*args, **kwargs)
        name = op.overloadpacket.__name__
        self.saw_uninitialised_memory |= "empty" in name
        if _compat.is_mutating(op):
            self._forget_aliases(_compat.tree_leaves((args[:1], kwargs, result)))
            if not name.endswith("_"):
                return result
        rule = RULES.get(name.strip("_"), _pointwise if torch.Tag.pointwise in op.tags else None)
        if rule and isinstance(result, torch.Tensor):
            shape, dtype = _shape(result), result.dtype
            answers: dict[tuple[Region, Position], Any] = {}

            def at(region: Region, position: Position) -> Any:
                if (region, position) not in answers:
                    # "Undecided" is remembered too, or each "or" would ask its operands twice.
                    answers[region, position] = None
                    self._take_step()
                    call = Call(op, operands, keywords, shape, dtype, region, position)
                    answers[region, position] = _stored(rule(call), dtype, region)
                if answers[region, position] is None:
                    raise UndecidedError
                return answers[region, position]

            self._known[id(result)] = result, Elements(shape, dtype, at)
        return result

    def _take_step(self) -> None:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise UndecidedError

    def _forget_aliases(self, written: list[Any]) -> None:
        storages = {_compat.storage_key(t) for t in written if isinstance(t, torch.Tensor)}
        for key, (tensor, _) in list(self._known.items()):
            if _compat.storage_key(tensor) in storages:
                del self._known[key]


def _shape(tensor: torch.Tensor) -> Position:
    return tuple(map(as_expression, tensor.shape))


def _undecided(region: Region, position: Position) -> Any:
    raise UndecidedError


def _stored(value: Any, dtype: torch.dtype, region: Region) -> Any:
    """The value as a tensor of this dtype would hold it."""
    value = simplest(value)
    if not isinstance(value, sympy.Basic):
        if isinstance(value, int):
            region.check_fits(int(value), torch.int64)
        exact = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
        return exact.to(dtype).item()
    if dtype == torch.bool:
        return not region.is_zero(value)
    if dtype not in INDEX_TYPES:
        raise UndecidedError
    region.check_fits(value, dtype)
    return value


def _pointwise(call: Call) -> Any:
    """PyTorch itself computes on numbers; only integer arithmetic is done on expressions."""
    values = [call.read(operand) for operand in call.args]
    if any(isinstance(value, Elements | torch.SymInt) for value in call.kwargs.values()):
        raise UndecidedError
    if not any(isinstance(value, sympy.Basic) for value in values):
        operands = [
            torch.full([1] * len(operand.shape), value, dtype=operand.dtype)
            if isinstance(operand, Elements)
            else value
            for operand, value in zip(call.args, values, strict=True)
        ]
        return call.op(*operands, **call.kwargs).item()

    rule = ON_INDICES.get(call.op.overloadpacket.__name__.strip("_"))
    if not rule or call.kwargs or len(values) != 2 or any(isinstance(v, float) for v in values):
        raise UndecidedError
    integers = [int(value) if isinstance(value, bool) else value for value in values]
    # Type promotion may cast a number, or a tensor without axes, to the other operand's dtype.
    for dtype in {operand.dtype for operand in call.args if isinstance(operand, Elements)}:
        for integer in integers if dtype != torch.bool else ():
            call.region.check_fits(integer, dtype)
    return rule(call.region, *integers)


ON_INDICES: dict[str, Callable[[Region, Any, Any], Any]] = {
    "add": lambda region, a, b: a + b,
    "sub": lambda region, a, b: a - b,
    "rsub": lambda region, a, b: b - a,
    "mul": lambda region, a, b: a * b,
    "ge": lambda region, a, b: region.is_nonnegative(a - b),
    "gt": lambda region, a, b: region.is_nonnegative(a - b - 1),
    "le": lambda region, a, b: region.is_nonnegative(b - a),
    "lt": lambda region, a, b: region.is_nonnegative(b - a - 1),
    "eq": lambda region, a, b: region.is_zero(a - b),
    "ne": lambda region, a, b: not region.is_zero(a - b),
}


def _short_circuit(decisive: bool, call: Call) -> Any:
    """One side of an "and" or an "or" may settle it although the other is undecided."""
    for operand in call.args:
        with contextlib.suppress(UndecidedError):
            if call.dtype == torch.bool and call.read(operand) is decisive:
                return decisive
    return _pointwise(call)


def _arange(call: Call) -> Any:
    if call.dtype not in INDEX_TYPES:
        raise UndecidedError
    start = call.read(call.args[0]) if len(call.args) > 1 else 0
    step = call.read(call.argument(2, "step", 1))
    if isinstance(start, float) or isinstance(step, float):
        raise UndecidedError
    return start + step * call.position[0]


def _reshape(call: Call) -> Any:
    """Only reshapes that add or drop axes of size 1."""
    source = call.args[0].shape
    if call.dtype != call.args[0].dtype:  # view(dtype) reinterprets the bits
        raise UndecidedError
    if [size for size in source if size != 1] != [size for size in call.shape if size != 1]:
        raise UndecidedError
    indices = (index for index, size in zip(call.position, call.shape, strict=True) if size != 1)
    return call.source_at([0 if size == 1 else next(indices) for size in source])


def _permute(call: Call) -> Any:
    order = [dim % len(call.shape) for dim in call.args[1]]
    return call.source_at([call.position[order.index(dim)] for dim in range(len(order))])


def _transpose(call: Call) -> Any:
    first, second = call.args[1:] or (0, -1)
    position = list(call.position)
    position[first], position[second] = position[second], position[first]
    return call.source_at(position)


def _from_start(region: Region, index: Any, size: Any) -> Any:
    """Resolve an index that may count from the end."""
    if region.is_nonnegative(index):
        return index
    if not region.proves(index + size):
        raise UndecidedError
    return index + size


def _slice(call: Call) -> Any:
    dim, start = call.argument(1, "dim", 0), call.read(call.argument(2, "start", 0))
    start = _from_start(call.region, start, call.args[0].shape[dim])
    step = call.read(call.argument(4, "step", 1))
    return call.source_at(call.moved(dim, start + step * call.position[dim]))


def _select(call: Call) -> Any:
    source = call.args[0].shape
    dim = call.args[1] % len(source)
    index = _from_start(call.region, call.read(call.args[2]), source[dim])
    return call.source_at([*call.position[:dim], index, *call.position[dim:]])


def _index(call: Call) -> Any:
    """Only one integer tensor for each axis."""
    source, indices = call.args
    if len(indices) != len(source.shape) or any(
        index is None or index.dtype not in INDEX_TYPES for index in indices
    ):
        raise UndecidedError
    pairs = zip(indices, source.shape, strict=True)
    return call.source_at([_from_start(call.region, call.read(i), size) for i, size in pairs])


def _triangle(side: int, call: Call) -> Any:
    row, column = call.position[-2:]
    offset = row + call.read(call.argument(1, "diagonal", 0)) - column
    return call.read(call.args[0]) if call.region.is_nonnegative(side * offset) else 0


def _cat(call: Call) -> Any:
    """Only one element in front of a tensor that continues it, as in ``diff(prepend=...)``."""
    parts, dim = call.args[0], call.argument(1, "dim", 0)
    index = call.position[dim]
    if len(parts) != 2 or any(len(part.shape) != len(call.shape) for part in parts):
        raise UndecidedError
    if parts[0].shape[dim] != 1:
        raise UndecidedError
    first = parts[0].at(call.region, call.moved(dim, 0))
    if index == 0:
        return first
    rest = parts[1].at(call.region, call.moved(dim, index - 1))
    if call.region.proves(index - 1):
        return rest
    if isinstance(index, sympy.Dummy) and (sympy.sympify(rest) - first).subs(index, 0) == 0:
        return rest
    raise UndecidedError


def _cumsum(call: Call) -> Any:
    """Only of an integer that is the same all along the axis."""
    dim = call.args[1]
    region, anywhere = call.region.along([0], [call.shape[dim] - 1])
    term = call.args[0].at(region, call.moved(dim, anywhere))
    if not isinstance(term, int) or call.dtype not in INDEX_TYPES:
        raise UndecidedError
    return int(term) * (call.position[dim] + 1)


def _for(names: str, rule: Callable[[Call], Any]) -> dict[str, Callable[[Call], Any]]:
    return dict.fromkeys(names.split(), rule)


RULES: dict[str, Callable[[Call], Any]] = {
    **_for("ones ones_like new_ones", lambda call: 1),
    **_for("zeros zeros_like new_zeros zero", lambda call: 0),
    **_for("full full_like fill copy", lambda call: call.read(call.args[1])),
    **_for(
        "alias clone detach expand lift_fresh lift_fresh_copy scalar_tensor to_copy",
        lambda call: call.read(call.args[0]),
    ),
    **_for("view unsafe_view unsqueeze squeeze", _reshape),
    **_for("bitwise_and logical_and", functools.partial(_short_circuit, False)),
    **_for("bitwise_or logical_or", functools.partial(_short_circuit, True)),
    **_for("transpose t", _transpose),
    "new_full": lambda call: call.read(call.args[2]),
    "where": lambda call: call.read(call.args[1 if call.read(call.args[0]) else 2]),
    "masked_fill": lambda call: call.read(call.args[2 if call.read(call.args[1]) else 0]),
    "tril": functools.partial(_triangle, 1),
    "triu": functools.partial(_triangle, -1),
    "arange": _arange,
    "cat": _cat,
    "cumsum": _cumsum,
    "index": _index,
    "permute": _permute,
    "select": _select,
    "slice": _slice,
}
