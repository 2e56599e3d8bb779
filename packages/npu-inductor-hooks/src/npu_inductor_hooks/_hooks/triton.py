"""Triton on the NPU: whether it is there, and what it can do."""

import importlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from .. import _compat
from .._compat import Target
from .._device import npu_is_the_accelerator
from .._shared.life_cycle import Handle
from .base import Around, Hook
from .declaration import Declaration


def _npu_has_triton() -> bool:
    return (
        npu_is_the_accelerator()
        and not _compat.triton_detection_is_disabled()
        and _compat.has_triton_package()
    )


def _npu_has_device_descriptors() -> bool:
    if not (npu_is_the_accelerator() and _compat.has_triton_package()):
        return False
    return hasattr(importlib.import_module("triton.language"), "make_tensor_descriptor")


def _or_else(npu_answer: Callable[[], bool]) -> Around:
    def around(original: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        return original(*args, **kwargs) or npu_answer()

    return around


class _HasTriton(Hook):
    name = "has_triton"

    def __init__(self) -> None:
        super().__init__()
        self._declaration = Declaration(is_triton_capable=lambda device=None: _npu_has_triton())

    def wraps(self) -> Mapping[Target, Around]:
        return {_compat.HAS_TRITON: _or_else(_npu_has_triton)}

    def apply(self, patches: ExitStack) -> None:
        super().apply(patches)
        self._declaration.apply(patches)


class _HasTritonTma(Hook):
    name = "has_triton_tma"

    def wraps(self) -> Mapping[Target, Around]:
        # has_triton_tma itself has no callers. It and the two host checks ask the first of these.
        in_kernels = _or_else(_npu_has_device_descriptors)
        return {
            _compat.device_supports_tma(): _or_else(npu_is_the_accelerator),
            _compat.HAS_TRITON_TMA_DEVICE: in_kernels,
            _compat.HAS_TRITON_STABLE_TMA_API: in_kernels,
        }


_HAS_TRITON, _HAS_TRITON_TMA = _HasTriton(), _HasTritonTma()


def patch_has_triton() -> Handle:
    """Make ``has_triton`` true where Triton imports and there is an NPU."""
    return _HAS_TRITON.enable()


def patch_has_triton_tma() -> Handle:
    """Count the NPU as a device for the tensor descriptors that the installed Triton has."""
    return _HAS_TRITON_TMA.enable()


def triton_support_ffts() -> bool:
    """Whether triton-ascend launches kernels with FFTS. False without triton-ascend."""
    try:
        ascend = importlib.import_module("triton.backends.ascend.utils")
    except ImportError:
        return False
    if ascend.force_disable_ffts():
        return False
    return bool(ascend.is_ffts_supported(ascend.get_ascend_arch_from_env()))
