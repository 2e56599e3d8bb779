"""torch's own modes and settings, which decide what ops a call runs, and if it may be replayed."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .... import _compat
from ...._targets import TARGETS
from ...switch import SWITCH

# Composite ops choose their kernels by these, and a CUDA graph keeps what the kernels chose.
_GETTERS = """
is_grad_enabled is_inference_mode_enabled get_default_dtype _get_default_device
_get_deterministic_algorithms _get_cudnn_enabled _get_cudnn_benchmark _get_cudnn_deterministic
_get_mkldnn_enabled _get_flash_sdp_enabled _get_mem_efficient_sdp_enabled _get_math_sdp_enabled
_get_cudnn_sdp_enabled _get_overrideable_sdp_enabled _get_fa3_sdp_enabled _get_sdp_priority_order
_get_math_sdp_allow_fp16_bf16_reduction is_autocast_cache_enabled
""".split()  # noqa: SIM905
_CUDA_GETTERS = """
_cuda_getDevice _get_cublas_allow_fp16_accumulation
_get_cublas_allow_bf16_reduced_precision_reduction
_get_cublas_allow_fp16_reduced_precision_reduction
""".split()  # noqa: SIM905
_MONITORING: Any = getattr(sys, "monitoring", None)


def settings() -> Iterator[tuple[str, Callable[[], Any]]]:
    uses_cuda = torch.cuda.is_initialized()
    for name in _GETTERS + (_CUDA_GETTERS if uses_cuda else []):
        if hasattr(torch._C, name):
            yield f"torch's setting {name.strip('_')}", getattr(torch._C, name)
    for op in ("matmul", "conv", "rnn") if uses_cuda else ():
        yield f"the float32 precision of {op}", _compat.float32_precision_getter(op)
    for device in filter(_compat.has_autocast, TARGETS):
        yield "autocast", functools.partial(torch.is_autocast_enabled, device)
        yield "autocast", functools.partial(torch.get_autocast_dtype, device)
    yield "the default device", _compat.default_device_of_mode
    yield "the options of enable()", functools.partial(getattr, SWITCH, "options")


def obstacle() -> str | None:
    """What else is watching this thread's ops or lines, and would miss those of a replay."""
    if sys.gettrace() is not None:
        return "a debugger or a coverage tool is on"
    if _MONITORING and (_MONITORING.get_tool(0) or _MONITORING.get_tool(1)):
        return "a debugger or a coverage tool is on"
    return _compat.what_watches_ops()
