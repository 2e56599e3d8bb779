"""Keeps the data of ``torch.tensor(data, device="meta")``, which stock drops before any op runs."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from .. import _compat
from . import twins
from .data_dependent import peek
from .twins import UnavailableError


def install(patches: ExitStack, get_limit: Callable[[], int]) -> None:
    def build(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if _is_tracing():
            return _build_traceably(original, args, kwargs, kwargs.get("device"))
        result = original(*args, **kwargs)
        _remember(args[0] if args else kwargs.get("data", kwargs.get("obj")), result, get_limit())
        return result

    def build_like(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_tracing():
            device = kwargs.get("device") or self.device
            return _build_traceably(original, (self, *args), kwargs, device)
        result = original(self, *args, **kwargs)
        _remember(args[0] if args else kwargs["data"], result, get_limit())
        return result

    for name in ("tensor", "as_tensor", "asarray"):
        patches.enter_context(_compat.wrapped_builtin(torch, name, build))
    patches.enter_context(_compat.wrapped_builtin(torch.Tensor, "new_tensor", build_like))


def _is_tracing() -> bool:
    return torch.compiler.is_dynamo_compiling() or _compat.in_fake_mode()


def _build_traceably(
    original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], device: Any
) -> Any:
    """Before torch 2.16, a literal made directly on meta does not become a fake tensor."""
    to_meta = device.type == "meta" if isinstance(device, torch.device) else device == "meta"
    if not to_meta or not args or isinstance(args[-1], torch.Tensor):
        return original(*args, **kwargs)
    on_cpu = {name: value for name, value in kwargs.items() if name != "requires_grad"}
    on_cpu["device"] = "cpu"
    result = original(*args, **on_cpu).to("meta")
    return result.requires_grad_() if kwargs.get("requires_grad") else result


def _remember(data: Any, result: Any, limit: int) -> None:
    if type(result) is not torch.Tensor or not result.is_meta or isinstance(data, torch.Tensor):
        return
    if result.numel() > limit or not _compat.is_plain(result) or _compat.in_custom_op_stand_in():
        return
    assumptions: set[str] = set()

    def on_cpu(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [on_cpu(member) for member in value]
        if not isinstance(value, torch.Tensor):
            return value
        if (known := peek(value)) is None:
            raise UnavailableError
        assumptions.update(known.assumptions)
        return known.tensor

    try:
        with _compat.unobserved():
            values = torch.tensor(on_cpu(data), dtype=result.dtype, device="cpu")
    except (UnavailableError, RuntimeError, TypeError):
        return  # The data holds unknown tensors, or the CPU has no such dtype.
    twins.attach_values(result, lambda: values, assumptions)
