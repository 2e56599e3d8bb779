"""``patch_is_gpu``: Inductor treats npu as a GPU."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from .. import _compat
from .._compat import Target
from .._device import NPU_ALIGN_BYTES, npu_module
from .._ledger import LEDGER
from .._shared.life_cycle import Handle
from .._shared.patching import require
from .base import Around, Hook
from .declaration import Declaration

_BACKEND_WITHOUT_GPU = "ascendc"


class _IsGpu(Hook):
    name = "is_gpu"

    def __init__(self) -> None:
        super().__init__()
        self._declaration = Declaration(is_gpu=lambda: True)
        self._listed_by_us = False

    def wraps(self) -> Mapping[Target, Around]:
        return {
            _compat.GET_GPU_TYPE: _get_gpu_type,
            _compat.TENSOR_IS_ALIGNED: _tensor_is_aligned,
            _compat.ADDMM_PATTERNS_INIT: _hide_absent_npu,
        }

    def apply(self, patches: ExitStack) -> None:
        super().apply(patches)
        if _compat.torch_npu_backend() == _BACKEND_WITHOUT_GPU:
            LEDGER.declined(self.name, "torch_npu's ascendc backend needs npu not to be a GPU")
            self._unlist()
            return
        self._declaration.apply(patches)
        # Other modules hold the list itself, so it is changed in place.
        if "npu" not in _compat.gpu_types():
            _compat.gpu_types().append("npu")
            self._listed_by_us = True
            patches.callback(self._unlist)
        _list_once()

    def _unlist(self) -> None:
        if self._listed_by_us:
            self._listed_by_us = False
            _list_once()
            # If torch_npu has loaded meanwhile, it relies on the entry that it found there.
            is_needed = _compat.torch_npu_backend() not in (None, _BACKEND_WITHOUT_GPU)
            if not is_needed and "npu" in _compat.gpu_types():
                _compat.gpu_types().remove("npu")


def _list_once() -> None:
    """torch_npu 2.11 appends npu without looking."""
    while _compat.gpu_types().count("npu") > 1:
        _compat.gpu_types().remove("npu")


def _get_gpu_type(original: Callable[[], str]) -> str:
    _list_once()
    try:
        return original()
    except (AttributeError, AssertionError):
        # Before 2.16, torch insists that each listed type has a module and at most one a device.
        modules = ((name, getattr(require("torch"), name, None)) for name in _compat.gpu_types())
        return next((name for name, module in modules if module and module.is_available()), "cuda")


def _hide_absent_npu(original: Callable[[], None]) -> None:
    """Before 2.16, freezing reads ``torch.<type>`` for each listed type, also in a CPU model."""
    gpu_types = _compat.gpu_types()
    if npu_module() is not None or "npu" not in gpu_types:
        return original()
    gpu_types.remove("npu")
    try:
        return original()
    finally:
        if HOOK.is_on and "npu" not in gpu_types:
            gpu_types.append("npu")


def _tensor_is_aligned(original: Callable[[Any], bool], tensor: Any) -> bool:
    if tensor.device.type != "npu":
        return original(tensor)
    offset = tensor.storage_offset() * tensor.element_size()
    return _compat.statically_known_true(offset % NPU_ALIGN_BYTES == 0)


HOOK = _IsGpu()


def patch_is_gpu() -> Handle:
    """Make Inductor treat npu as a GPU, whose inputs are aligned at ``NPU_ALIGN_BYTES``."""
    return HOOK.enable()
