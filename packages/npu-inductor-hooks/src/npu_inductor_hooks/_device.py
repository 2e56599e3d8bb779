"""The NPU, as torch sees it once torch_npu has registered it."""

from typing import Any

NPU_ALIGN_BYTES = 32
"""The alignment that Ascend kernels want of a tensor's data. Inductor's own figure is 16."""


def npu_module() -> Any:
    """``torch.npu``, or None."""
    import torch

    return getattr(torch, "npu", None)


def npu_is_the_accelerator() -> bool:
    """Inductor's Triton answers hold for the whole process, so beside CUDA they stay CUDA's."""
    import torch

    npu = npu_module()
    return npu is not None and bool(npu.is_available()) and not torch.cuda.is_available()


def get_current_raw_stream(device: Any = None) -> int:
    """The address of the current stream of an NPU, given as an index or a ``torch.device``."""
    if (npu := npu_module()) is None:
        raise RuntimeError("torch has no npu device; install torch_npu and import it")
    return npu.current_stream(device).npu_stream
