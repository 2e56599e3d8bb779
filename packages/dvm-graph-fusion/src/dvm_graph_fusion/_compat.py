"""Private torch names that may differ between the supported versions."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ._shared.patching import require


def without_tensor_modes() -> contextlib.AbstractContextManager[Any]:
    return require("torch.utils._python_dispatch", "_disable_current_modes")()


def reinterpret_tensor() -> Callable[..., torch.Tensor]:
    """``(tensor, shape, strides, offset=0)``: the same memory, without autograd's view tracking."""
    return require("torch", "_C._dynamo.guards._reinterpret_tensor")


def direct_allocator(device_type: str) -> Callable[..., torch.Tensor]:
    """``(shape, strides, dtype)``: ``empty_strided`` without the dispatcher."""
    return require("torch", f"_C._dynamo.guards._empty_strided_{device_type}")


def current_raw_stream() -> Callable[[int], int]:
    return require("torch", "_C._cuda_getCurrentRawStream")


def statically_true(condition: Any) -> bool:
    """Whether a condition on sizes always holds. Adds no guard."""
    if isinstance(condition, bool):
        return condition
    return require("torch.fx.experimental.symbolic_shapes", "statically_known_true")(condition)


def size_hint(size: Any) -> int:
    """A size's value in the example that is being compiled, or a stand-in."""
    if isinstance(size, int):
        return size
    return size.node.hint if size.node.hint is not None else 1024


def is_plain_tensor(tensor: Any) -> bool:
    fake = require("torch._subclasses.fake_tensor", "FakeTensor")
    return type(tensor) in (fake, torch.Tensor, torch.nn.Parameter)


def has_plain_memory(tensor: torch.Tensor) -> bool:
    is_lazy = tensor.is_neg() or tensor.is_conj()
    return tensor.layout is torch.strided and not (is_lazy or tensor.is_nested)


def is_composite(op: Any) -> bool:
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def is_transforming() -> bool:
    """Whether something else, such as vmap or a tracer, wants to see each op."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


def eager_state(device_types: Iterable[str]) -> tuple[Any, ...]:
    """The global settings that change which ops a function runs."""
    state = (torch.is_grad_enabled(), torch.get_default_dtype())
    if torch._C._len_torch_function_stack():
        state += (torch.get_default_device(),)  # type: ignore[assignment]
    if not torch._C._is_any_autocast_enabled():
        return state
    devices = [device for device in device_types if _autocasts(device)]
    return *state, *((device, torch.get_autocast_dtype(device)) for device in devices)


def _autocasts(device_type: str) -> bool:
    is_known = device_type in torch._C._autocast_supported_devices() or hasattr(torch, device_type)
    return is_known and torch.is_autocast_enabled(device_type)


@functools.cache
def flexible_layout_tag() -> Any:
    return require("torch", "Tag.flexible_layout")


def inductor_writes_cpp_wrapper() -> bool:
    config = require("torch._inductor.config")
    aot = require("torch._inductor.virtualized", "V").aot_compilation
    return bool(config.cpp_wrapper) or aot is True
