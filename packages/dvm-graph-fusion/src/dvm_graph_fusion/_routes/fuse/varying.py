"""Lets a number that changes between calls be an argument of the kernels, where that is safe.

The function is given a stand-in, which allows only arithmetic: with other numbers, which Python
does again at each call, and with a float tensor. Any other use could depend on the value.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from .recorder import UnrecordableError

Formula = Callable[[Sequence[Any]], Any]
"""Gives a number from the leaves of a call's arguments."""

_TENSOR_DTYPES = {float: torch.float64, int: torch.int64}
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_CONVERSIONS = ("bool", "int", "float", "complex", "index", "hash", "repr", "format", "reduce_ex")
# With a float tensor that has dims, these treat a number and a CPU tensor of it alike.
_TENSOR_OPS = {"add", "sub", "mul", "div", "truediv", "rsub", "rdiv", "rtruediv", *_COMPARISONS}


class Slot(NamedTuple):
    """One input of a recording that is a number."""

    formula: Formula
    kind: type

    def tensor(self, leaves: Sequence[Any]) -> torch.Tensor | None:
        """None where Python's arithmetic fails, or gives another type than it did when recorded."""
        try:
            number: Any = self.formula(leaves)
            tensor = torch.scalar_tensor(number, dtype=_TENSOR_DTYPES[self.kind], device="cpu")
        except (ArithmeticError, RuntimeError, TypeError, ValueError):
            return None
        return tensor if type(number) is self.kind else None


class Numbers:
    """The stand-ins of one recording."""

    def __init__(self, leaves: Sequence[Any]) -> None:
        self.leaves = leaves
        self.slots: list[Slot] = []
        self.tensors: list[torch.Tensor] = []
        """What the recording saw for each slot."""
        self.was_observed = False
        """This outlasts the exception, which the function may catch."""

    def stand_in(self, position: int) -> "_StandIn":
        return _StandIn(self, operator.itemgetter(position))

    def observe(self) -> NoReturn:
        self.was_observed = True
        raise UnrecordableError("Python looks at a number")

    def as_tensor(self, formula: Formula) -> torch.Tensor:
        slot = Slot(formula, type(formula(self.leaves)))
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            tensor = slot.tensor(self.leaves) if slot.kind in _TENSOR_DTYPES else None
        if tensor is None:
            self.observe()
        self.slots.append(slot)
        self.tensors.append(tensor)
        return tensor


class _StandIn:
    def __init__(self, numbers: Numbers, formula: Formula) -> None:
        self.numbers, self.formula = numbers, formula

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For ``isinstance``. An argument's type is part of the signature; a result's is not."""
        if isinstance(self.formula, operator.itemgetter):
            return type(self.formula(self.numbers.leaves))
        return _StandIn

    def __neg__(self) -> "_StandIn":
        formula = self.formula
        return _StandIn(self.numbers, lambda leaves: -formula(leaves))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        stand_ins = [arg for arg in args if type(arg) is cls]
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        if len(args) != 2 or len(stand_ins) != 1:
            _find_stand_in(args, kwargs).numbers.observe()
        numbers, name = stand_ins[0].numbers, getattr(func, "__name__", "").strip("_")
        is_plain = tensors and tensors[0].is_floating_point() and tensors[0].dim() and not kwargs
        if not is_plain or name not in _TENSOR_OPS:
            numbers.observe()
        return func(*(numbers.as_tensor(arg.formula) if type(arg) is cls else arg for arg in args))


def _find_stand_in(*nested: Any) -> _StandIn:
    return next(leaf for leaf in torch.utils._pytree.tree_leaves(nested) if type(leaf) is _StandIn)


def _arithmetic(compute: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def method(self: _StandIn, other: Any) -> Any:
        formula = self.formula
        if type(other) is _StandIn:
            second = other.formula
            return _StandIn(self.numbers, lambda leaves: compute(formula(leaves), second(leaves)))
        if type(other) in _TENSOR_DTYPES:
            return _StandIn(self.numbers, lambda leaves: compute(formula(leaves), other))
        return _only_with_a_tensor(self, other)

    return method


def _only_with_a_tensor(self: _StandIn, other: Any = None) -> Any:
    """The tensor's own method is then tried, and calls ``__torch_function__``."""
    return NotImplemented if isinstance(other, torch.Tensor) else self.numbers.observe()


def _observe(self: _StandIn, *ignored: Any) -> NoReturn:
    self.numbers.observe()


for _name in _ARITHMETIC:
    _op = getattr(operator, _name)
    setattr(_StandIn, f"__{_name}__", _arithmetic(_op))
    setattr(_StandIn, f"__r{_name}__", _arithmetic(lambda a, b, op=_op: op(b, a)))  # type: ignore[misc]
for _name in _COMPARISONS:
    setattr(_StandIn, f"__{_name}__", _only_with_a_tensor)
for _name in _CONVERSIONS:
    setattr(_StandIn, f"__{_name}__", _observe)
