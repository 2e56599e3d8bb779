"""Everything that the Ascend target needs from torch_npu."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..._ir.errors import DeclinedError

# torch_npu's numbers for the chips that have a DVM.
_ASCEND_910B, _ASCEND_910_93, _ASCEND_950 = range(220, 240), range(250, 260), 260
# NCHW, NHWC, ND and NCDHW. The others tile the data, so strides do not describe it.
_PLAIN_FORMATS = (0, 1, 2, 30)


@dataclass(frozen=True)
class Toolkit:
    dvm: Any
    """Has ``GraphSplitKernel``, ``DynGraphSplitKernel`` and ``DataType``."""
    is_950: bool
    is_capturing: Callable[[], bool]
    has_plain_format: Callable[[torch.Tensor], bool]
    drain_queue: Callable[[], object]
    """Waits until torch_npu's launching thread has handed everything over, not for the device."""


@functools.cache
def load() -> Toolkit:
    """Raises ``DeclinedError`` where there is no DVM."""
    try:
        import torch_npu

        # Not torch_npu._inductor.dvm: importing that patches Inductor for the whole process.
        from torch_npu._C import dvm
        from torch_npu.npu._backends import get_soc_version
    except ImportError as error:
        raise DeclinedError(f"torch_npu's DVM builder cannot be imported: {error}") from error
    chip = get_soc_version()
    if chip not in _ASCEND_910B and chip not in _ASCEND_910_93 and chip < _ASCEND_950:
        raise DeclinedError("DVM needs an Ascend 910B, 910_93 or 950")
    return Toolkit(
        dvm,
        is_950=chip >= _ASCEND_950,
        is_capturing=torch_npu.npu.is_current_stream_capturing,
        has_plain_format=lambda tensor: torch_npu.get_npu_format(tensor) in _PLAIN_FORMATS,
        drain_queue=lambda: torch_npu.npu.current_stream().npu_stream,
    )
