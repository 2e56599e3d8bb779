"""What the compiler needs to know about the tensor that an FX node produces."""

import math
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .. import _compat
from .._ir.dtypes import DType, dtype_named
from .._ir.errors import DeclinedError

# A kernel has seven axes after merging, so more dims would seldom fit.
MAX_RANK = 8


class Description(NamedTuple):
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    torch_dtype: torch.dtype
    device: torch.device
    problem: str | None = None
    """Why the machines cannot read such a tensor, whatever its dtype and shape."""

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Description":
        if not _compat.is_plain_tensor(tensor):
            problem = f"tensor subclass {type(tensor).__name__}"
        elif tensor.layout != torch.strided or tensor.is_nested:
            problem = "a tensor that is not strided"
        elif tensor.is_neg() or _compat.is_zero_tensor(tensor):
            problem = "a lazily negated or zero tensor"
        else:
            return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)
        return cls((), (), tensor.dtype, tensor.device, problem)

    def check(self) -> "Description":
        if self.problem:
            raise DeclinedError(self.problem)
        dtype_named(self.torch_dtype)
        if len(self.shape) > MAX_RANK:
            raise DeclinedError(f"more than {MAX_RANK} dims")
        if self.is_empty:
            raise DeclinedError("an empty tensor")
        return self

    @property
    def dtype(self) -> DType:
        """Raises ``DeclinedError`` for one that the table does not have."""
        return dtype_named(self.torch_dtype)

    def is_host_number(self, region_device: torch.device) -> bool:
        """Whether the host reads it at each launch. Dynamo passes a float as such a float64."""
        if self.shape or self.device.type != "cpu" or self.problem:
            return False
        return self.device != region_device or self.torch_dtype == torch.float64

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

    @property
    def is_contiguous(self) -> bool:
        strides = [step for step, size in zip(self.strides, self.shape, strict=True) if size > 1]
        return self.is_dense and strides == sorted(strides, reverse=True)


def describe(node: Node) -> Any:
    """A ``Description``; a list of them for several results; otherwise the value itself."""
    return _described(node.meta.get("val"))


def _described(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return Description.of(value)
    if isinstance(value, list | tuple) and not isinstance(value, Description):
        return [_described(member) for member in value]
    return value
