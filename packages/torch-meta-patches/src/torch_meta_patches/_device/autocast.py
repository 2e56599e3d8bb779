"""Autocast for meta tensors.

Torch has no autocast state or dispatch key for meta, so we borrow those of the IPU, for which it
ships no kernels. Meta tensors do not carry that key: a thread includes it while autocast is on.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from .. import _compat
from .._compat import Key, Op, aten
from .._compiler.graphs import separate_cache_entries
from .._dispatch.holding import Patch
from .._dispatch.interception import Arguments, Keywords, arguments_by_name, tensors_in
from .._shared.life_cycle import check_choice
from .._shared.patching import wrapped
from .autocast_rules import Rule, rules
from .imitation import DEVICES
from .sharding import is_distributed

HOST = "ipu"
_KEY = Key.AutocastIPU
_FIXED_DTYPES = {Rule.FP32: torch.float32, Rule.FP16: torch.float16}
_DEFAULT_DTYPES = {"cuda": torch.float16, "cpu": torch.bfloat16}


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.weight_casts: dict[tuple[object, ...], tuple[torch.Tensor, torch.Tensor]] = {}
        self.suspending_regions: list[torch.autocast] = []


_thread = _ThreadState()
_late_patches: dict[str, ExitStack] = {}


def _is_eligible(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.is_meta
        and value.is_floating_point()
        and value.dtype != torch.float64
    )


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list | tuple):
        return [_cast(member, dtype) for member in value]
    if not _is_eligible(value) or value.dtype == dtype:
        return value
    is_weight = value.dtype == torch.float32 and value.requires_grad and value.is_leaf
    is_real = _compat.is_plain(value) or is_distributed(value.__class__)
    cacheable = is_weight and _compat.base_of(value) is None and is_real
    if not cacheable or not torch.is_autocast_cache_enabled() or torch.is_inference_mode_enabled():
        return value.to(dtype)
    # As on real devices, the copy lives until the outermost block ends, which shows in the peak.
    key = (id(value), dtype, torch.is_grad_enabled())
    if key not in _thread.weight_casts:
        _thread.weight_casts[key] = (value, value.to(dtype))
    return _thread.weight_casts[key][1]


def _call_with_fp32_result(op: Op, args: Arguments, kwargs: Keywords) -> Any:
    named = arguments_by_name(op, args, kwargs)
    if op.overloadpacket is aten.norm:  # It takes a dtype only in other overloads.
        dtype = torch.float32 if _is_eligible(args[0]) else args[0].dtype
        reduction = (named["dim"], named.get("keepdim", False)) if "dim" in named else ()
        return aten.norm(args[0], named.get("p", 2), *reduction, dtype=dtype)
    if not _is_eligible(args[0]) or named.get("dtype") is not None:
        return op(*args, **kwargs)
    return op(*args, **kwargs, dtype=torch.float32)


def _call_with_casts(op: Op, rule: Rule, args: Arguments, kwargs: Keywords) -> Any:
    if rule is Rule.REFUSED:
        raise RuntimeError(
            f"{_compat.short_name(op)} is unsafe to autocast, and CUDA refuses it. "
            "Use binary_cross_entropy_with_logits, or leave the autocast block first."
        )
    if rule is Rule.FP32_RESULT:
        return _call_with_fp32_result(op, args, kwargs)
    dtype = _FIXED_DTYPES.get(rule) or torch.get_autocast_dtype(HOST)
    if rule is Rule.WIDEST:
        for tensor in filter(_is_eligible, tensors_in(args)):
            if torch.float32 in (dtype, tensor.dtype):
                dtype = torch.float32
            elif tensor.dtype != dtype:
                raise RuntimeError(f"autocast to {dtype} cannot promote a {tensor.dtype} tensor")
    return op(*_cast(args, dtype), **{name: _cast(value, dtype) for name, value in kwargs.items()})


def _kernel(name: str) -> Callable[..., Any]:
    op = _compat.find_op(name)
    is_composite = _compat.has_kernel(name, "CompositeImplicitAutograd")

    def kernel(*args: Any, **kwargs: Any) -> Any:
        rule = rules(_patch.options or "cuda").get(name)
        on_meta = any(tensor.is_meta for tensor in tensors_in(args))
        if rule is None and on_meta and is_composite:
            # Only the other device covers this op. What it calls may still be cast.
            return _compat.call_kernel(op, Key.CompositeImplicitAutograd, *args, **kwargs)
        with _compat.key_excluded(_KEY):
            if rule is None or not on_meta:
                return op(*args, **kwargs)
            return _call_with_casts(op, rule, args, kwargs)

    return _compat.never_compiled(kernel)


def _on_host(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], str) and args[0] == "meta":
        return original(HOST, *args[1:], **kwargs)
    if kwargs.get("device_type") == "meta":
        return original(*args, **{**kwargs, "device_type": HOST})
    return original(*args, **kwargs)


def _set_enabled(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    _on_host(original, *args, **kwargs)
    if not torch.compiler.is_dynamo_compiling():
        enabled = torch.is_autocast_enabled(HOST)
        _compat.set_key_included(_KEY, enabled)
        if enabled:
            _patch_transformers()


def _clear_cache(original: Callable[[], None]) -> None:
    original()
    if not torch.compiler.is_dynamo_compiling():
        _thread.weight_casts.clear()


def _enter_region(original: Callable[..., Any], region: Any) -> Any:
    """Models name "cuda" when they keep a region in fp32, and meta is standing in for it."""
    entered = original(region)
    stands_in = region.device == "cuda" and _patch.options == "cuda"
    if stands_in and not _compat.turns_autocast_on(region) and torch.is_autocast_enabled(HOST):
        _thread.suspending_regions.append(region)
        torch.set_autocast_enabled(HOST, False)
    return entered


def _exit_region(original: Callable[..., Any], region: Any, *exc_info: Any) -> Any:
    regions = _thread.suspending_regions
    if regions and regions[-1] is region:
        regions.pop()
        torch.set_autocast_enabled(HOST, True)
    return original(region, *exc_info)


def _maybe_autocast(
    original: Callable[..., Any], device_type: str, *args: Any, **kwargs: Any
) -> Any:
    return original(HOST if device_type == "meta" else device_type, *args, **kwargs)


def _patch_transformers() -> None:
    """Its ``maybe_autocast`` ignores meta, which would leave its fp32 regions to be cast."""
    module = sys.modules.get("transformers.utils.generic")
    if hasattr(module, "maybe_autocast") and (patches := _late_patches.pop("transformers", None)):
        patches.enter_context(wrapped(module, "maybe_autocast", _maybe_autocast))
        _compat.never_compiled(vars(module)["maybe_autocast"])


@functools.cache
def _skip_uncovered_ops() -> torch.library.Library:
    """Never undone: a thread that still had the key included could run no op without it."""
    library = torch.library.Library("_", "IMPL")
    library.fallback(torch.library.fallthrough_kernel, _KEY.name)
    return library


def _install(patches: ExitStack) -> None:
    _compat.AUTOCAST_AVAILABLE.get()
    _skip_uncovered_ops()
    kernels = {name: _kernel(name) for like in DEVICES for name in rules(like)}
    patches.enter_context(_compat.registered(_KEY.name, kernels))
    arounds: dict[str, Callable[..., Any]] = {
        "is_autocast_enabled": _on_host,
        "get_autocast_dtype": _on_host,
        "set_autocast_dtype": _on_host,
        _compat.AUTOCAST_AVAILABLE.path: _on_host,
        "set_autocast_enabled": _set_enabled,
        "clear_autocast_cache": _clear_cache,
    }
    for name, around in arounds.items():
        patches.enter_context(_compat.wrapped_builtin(_compat.bindings, name, around))
    patches.enter_context(wrapped(torch.autocast, "__enter__", _enter_region))
    patches.enter_context(wrapped(torch.autocast, "__exit__", _exit_region))
    _late_patches["transformers"] = patches.enter_context(ExitStack())
    patches.callback(_late_patches.clear)
    _patch_transformers()
    patches.enter_context(separate_cache_entries("autocast", _describe_state))
    patches.callback(_switch_off_in_this_thread)


def _describe_state() -> object:
    return _patch.options, torch.is_autocast_enabled(HOST), str(torch.get_autocast_dtype(HOST))


def _switch_off_in_this_thread() -> None:
    torch.set_autocast_enabled(HOST, False)
    _thread.weight_casts.clear()


_patch: Patch[str] = Patch(_install)


@contextmanager
def support_autocast_for_meta(like: str = "cuda") -> Iterator[None]:
    """Make ``torch.autocast("meta")`` cast by the rules of CUDA or of the CPU."""
    check_choice("like", like, DEVICES)
    thread, dtype_before = threading.get_ident(), torch.get_autocast_dtype(HOST)
    with _patch.held(like):
        sets_default = not torch.is_autocast_enabled(HOST)
        if sets_default:
            torch.set_autocast_dtype(HOST, _DEFAULT_DTYPES[like])
        try:
            yield
        finally:
            if sets_default and threading.get_ident() == thread:
                torch.set_autocast_dtype(HOST, dtype_before)
