"""Reversible Inductor support for Ascend NPUs."""

# Nothing here imports torch, because the doctor must run where that fails.
from ._device import NPU_ALIGN_BYTES, get_current_raw_stream
from ._hooks.gpu import patch_is_gpu
from ._hooks.graph_capture import patch_get_first_incompatible_cudagraph_node
from ._hooks.templates import (
    patch_use_catlass_template,
    patch_use_triton_template,
    use_catlass_template,
    use_triton_template,
)
from ._hooks.triton import patch_has_triton, patch_has_triton_tma, triton_support_ffts
from ._ledger import report
from ._switch import disable, enable, is_enabled

__all__ = [
    "NPU_ALIGN_BYTES",
    "disable",
    "enable",
    "get_current_raw_stream",
    "is_enabled",
    "patch_get_first_incompatible_cudagraph_node",
    "patch_has_triton",
    "patch_has_triton_tma",
    "patch_is_gpu",
    "patch_use_catlass_template",
    "patch_use_triton_template",
    "report",
    "triton_support_ffts",
    "use_catlass_template",
    "use_triton_template",
]
