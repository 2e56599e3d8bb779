"""Tensors' memory, and the kinds of tensor that tracing makes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._shared.patching import require

is_view = torch.Tensor._is_view
is_zero_tensor = torch.Tensor._is_zerotensor
copy_each = torch._foreach_copy_


def reinterpret_tensor() -> Callable[..., torch.Tensor]:
    """``(tensor, shape, strides, offset=0)``: the same memory, without autograd's view tracking."""
    return require("torch", "_C._dynamo.guards._reinterpret_tensor")


def direct_allocator(device_type: str) -> Callable[..., torch.Tensor]:
    """``(shape, strides, dtype)``: ``empty_strided`` without the dispatcher."""
    return require("torch", f"_C._dynamo.guards._empty_strided_{device_type}")


def current_raw_stream() -> Callable[[int], int]:
    return require("torch", "_C._cuda_getCurrentRawStream")


def is_fake(value: Any) -> bool:
    return type(value) is require("torch._subclasses.fake_tensor", "FakeTensor")


def is_functional(value: Any) -> bool:
    return type(value) is require("torch._subclasses.functional_tensor", "FunctionalTensor")


def is_plain_tensor(tensor: Any) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) or is_fake(tensor)


def has_plain_memory(tensor: torch.Tensor) -> bool:
    is_lazy = tensor.is_neg() or tensor.is_conj()
    return tensor.layout is torch.strided and not (is_lazy or tensor.is_nested)


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """What a subclass that wraps other tensors, such as DTensor, is made of."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return []
    members = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return [member for member in members if isinstance(member, torch.Tensor)]


def storage_identity(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def tensor_check(examples: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Whether tensors have the examples' types, dispatch keys, layouts and ``requires_grad``."""
    guards = require("torch", "_C._dynamo.guards.TensorGuards")
    return guards(*examples, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def is_ordinary(tensor: torch.Tensor) -> bool:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not has_plain_memory(tensor):
        return False
    return torch._C._has_storage(tensor) and not tensor._is_zerotensor()


def is_alias(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch._C._is_alias_of(one, other)  # type: ignore[attr-defined]


def tensor_classes() -> tuple[type, ...]:
    return torch._C.TensorBase, torch._C._TensorMeta, torch._C._FunctionBase


def suggested_layout(tensor: torch.Tensor) -> torch.memory_format:
    return require("torch._prims_common", "suggest_memory_format")(tensor)
