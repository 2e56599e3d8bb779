"""torch's settings, autocast among them, and the native functions that read them."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

COMMON_GETTERS = """
is_grad_enabled is_inference_mode_enabled get_default_dtype _get_default_device
_get_deterministic_algorithms
""".split()  # noqa: SIM905
# A CUDA graph keeps what the kernels chose by these.
CUDA_GETTERS = """
_cuda_getDevice _get_cublas_allow_fp16_accumulation
_get_cublas_allow_bf16_reduced_precision_reduction
_get_cublas_allow_fp16_reduced_precision_reduction
""".split()  # noqa: SIM905
# Composite ops choose their kernels by these.
CHOOSING_GETTERS = """
_get_cudnn_enabled _get_cudnn_benchmark _get_cudnn_deterministic _get_mkldnn_enabled
_get_flash_sdp_enabled _get_mem_efficient_sdp_enabled _get_math_sdp_enabled _get_cudnn_sdp_enabled
_get_overrideable_sdp_enabled _get_fa3_sdp_enabled _get_sdp_priority_order
_get_math_sdp_allow_fp16_bf16_reduction is_autocast_cache_enabled
""".split()  # noqa: SIM905

# Each is a function of its arguments, or of the settings that every recording guards; or it changes
# such a setting, which is seen if it is not put back.
PURE_FUNCTIONS = """
is_grad_enabled _set_grad_enabled is_inference_mode_enabled get_default_dtype _get_default_device
_is_any_autocast_enabled _is_autocast_available
_has_torch_function _has_torch_function_unary _has_torch_function_variadic _get_tracing_state
_is_tracing _are_functorch_transforms_active is_anomaly_enabled _log_api_usage_once _infer_size
_get_privateuse1_backend_name _cuda_isCurrentStreamCapturing _cuda_getDeviceCount _cuda_getDevice
_get_dispatch_mode _disabled_torch_function_impl _disabled_torch_dispatch_impl _is_key_in_tls
""".split()  # noqa: SIM905
# The same, for the settings that only some recordings guard.
RARE_SETTING_FUNCTIONS = """
is_autocast_enabled get_autocast_dtype is_autocast_cpu_enabled get_autocast_cpu_dtype
get_autocast_gpu_dtype is_autocast_cache_enabled
_get_sdp_priority_order _set_sdp_priority_order _set_sdp_use_cudnn _set_sdp_use_flash
_set_sdp_use_math _set_sdp_use_mem_efficient _set_sdp_use_overrideable
""".split()  # noqa: SIM905


def native_function(name: str) -> Any:
    """None if this version has no such function."""
    return getattr(torch._C, name, None)


def float32_precision_getter(op: str) -> Callable[[], str]:
    return functools.partial(torch._C._get_fp32_precision_getter, "cuda", op)


def has_autocast(device_type: str) -> bool:
    return device_type in torch._C._autocast_supported_devices() or hasattr(torch, device_type)


is_any_autocast_on = torch._C._is_any_autocast_enabled


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    return torch._C._DisableAutocast() if is_any_autocast_on() else contextlib.nullcontext()
