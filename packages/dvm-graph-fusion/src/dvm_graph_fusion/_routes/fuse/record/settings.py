"""torch's own modes and settings, which decide what ops a call runs, and if it may be replayed."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .... import _compat
from ...._targets import TARGETS
from ...switch import SWITCH

_GETTERS = """
is_grad_enabled is_inference_mode_enabled get_default_dtype _get_default_device
_get_deterministic_algorithms
""".split()  # noqa: SIM905
# A CUDA graph keeps what the kernels chose by these.
_CUDA_GETTERS = """
_cuda_getDevice _get_cublas_allow_fp16_accumulation
_get_cublas_allow_bf16_reduced_precision_reduction
_get_cublas_allow_fp16_reduced_precision_reduction
""".split()  # noqa: SIM905
# Composite ops choose their kernels by these.
_CHOOSING_GETTERS = """
_get_cudnn_enabled _get_cudnn_benchmark _get_cudnn_deterministic _get_mkldnn_enabled
_get_flash_sdp_enabled _get_mem_efficient_sdp_enabled _get_math_sdp_enabled _get_cudnn_sdp_enabled
_get_overrideable_sdp_enabled _get_fa3_sdp_enabled _get_sdp_priority_order
_get_math_sdp_allow_fp16_bf16_reduction is_autocast_cache_enabled
""".split()  # noqa: SIM905
_MONITORING: Any = getattr(sys, "monitoring", None)

Setting = tuple[str, Callable[[], Any]]


def common_settings() -> Iterator[Setting]:
    """Any call may depend on these."""
    yield from _named(_GETTERS)
    if torch.cuda.is_initialized():
        yield from _named(_CUDA_GETTERS)
        yield "the float32 precision of matmul", _compat.float32_precision_getter("matmul")
    yield "autocast", _compat.is_any_autocast_on
    yield "the default device", torch._C._len_torch_function_stack
    if torch._C._len_torch_function_stack():
        yield "the default device", _compat.default_device_of_mode
    yield "the options of enable()", functools.partial(getattr, SWITCH, "options")


def rare_settings() -> Iterator[Setting]:
    """Plain arithmetic without autocast depends on none, and to check them costs a few ops."""
    yield from _named(_CHOOSING_GETTERS)
    for op in ("conv", "rnn") if torch.cuda.is_initialized() else ():
        yield f"the float32 precision of {op}", _compat.float32_precision_getter(op)
    for device in filter(_compat.has_autocast, TARGETS):
        yield "autocast", functools.partial(torch.is_autocast_enabled, device)
        yield "autocast", functools.partial(torch.get_autocast_dtype, device)


def _named(names: list[str]) -> Iterator[Setting]:
    for name in names:
        if hasattr(torch._C, name):
            yield f"torch's setting {name.strip('_')}", getattr(torch._C, name)


def obstacle() -> str | None:
    """What else is watching this thread's ops or lines, and would miss those of a replay."""
    if sys.gettrace() is not None:
        return "a debugger or a coverage tool is on"
    if _MONITORING and (_MONITORING.get_tool(0) or _MONITORING.get_tool(1)):
        return "a debugger or a coverage tool is on"
    return _compat.what_watches_ops()
