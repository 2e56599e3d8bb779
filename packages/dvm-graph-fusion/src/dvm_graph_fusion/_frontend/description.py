"""What the compiler needs to know about the tensor that an FX node produces."""

import math
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .. import _compat
from .._ir.ops import ITEM_SIZES

MAX_RANK = 8


class DeclinedError(Exception):
    """A node stays with PyTorch; the message says why."""


class Description(NamedTuple):
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: str
    device: torch.device
    problem: str | None = None
    """Why the machines cannot read such a tensor, whatever its dtype and shape."""

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Description":
        dtype = dtype_name(tensor.dtype)
        if not _compat.is_plain_tensor(tensor):
            problem = f"tensor subclass {type(tensor).__name__}"
        elif tensor.layout != torch.strided or tensor.is_nested:
            problem = "a tensor that is not strided"
        elif tensor.is_neg() or tensor._is_zerotensor():
            problem = "a lazily negated or zero tensor"
        else:
            return cls(tuple(tensor.shape), tensor.stride(), dtype, tensor.device)
        return cls((), (), dtype, tensor.device, problem)

    def check(self) -> "Description":
        if self.problem:
            raise DeclinedError(self.problem)
        if self.dtype not in ITEM_SIZES:
            raise DeclinedError(f"dtype {self.dtype}")
        if len(self.shape) > MAX_RANK:
            raise DeclinedError(f"more than {MAX_RANK} dims")
        if self.is_empty:
            raise DeclinedError("an empty tensor")
        return self

    @property
    def is_empty(self) -> bool:
        return any(type(size) is int and size == 0 for size in self.shape)

    @property
    def elements(self) -> int:
        """In the example that is being compiled."""
        return math.prod(map(_compat.size_hint, self.shape))

    @property
    def is_dense(self) -> bool:
        expected = 1
        hints = zip(
            *(map(_compat.size_hint, side) for side in (self.strides, self.shape)), strict=True
        )
        for stride, size in sorted(hints):
            if size != 1 and stride != expected:
                return False
            expected *= size
        return True


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(node: Node) -> Any:
    """A ``Description``; a list of them for several results; otherwise the value itself."""
    return _described(node.meta.get("val"))


def _described(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return Description.of(value)
    if isinstance(value, list | tuple) and not isinstance(value, Description):
        return [_described(member) for member in value]
    return value
