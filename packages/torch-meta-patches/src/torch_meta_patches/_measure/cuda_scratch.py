"""Memory that CUDA kernels hold while they run, which their meta kernels do not show.

The formulas match what single ops allocated on an H200.
"""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._compat import Op, aten


def _attention_backward(_: Tensor, query: Tensor, key: Tensor, value: Tensor, *__: Any) -> int:
    """An fp32 accumulator for the queries, and a key and value gradient for each query head."""
    group = query.shape[1] // key.shape[1]
    return 4 * query.numel() + (group * (key.nbytes + value.nbytes) if group > 1 else 0)


def _transposed_copies(image: Tensor, weight: Tensor, output: Tensor, groups: int) -> int:
    """cuDNN works with channels last, and converts other images on the way in and out."""
    is_matrix_product = math.prod(weight.shape[2:]) == 1 and image.shape[2:] == output.shape[2:]
    if is_matrix_product or groups > 1 or image.stride(1) == 1:
        return 0
    return image.nbytes + output.nbytes


_FORMULAS: dict[Op, Callable[[tuple[Any, ...], Any], int]] = {
    aten._safe_softmax.default: lambda _, out: out.numel(),
    aten._softmax_backward_data.default: lambda _, out: out.nbytes,
    aten.convolution.default: lambda a, out: _transposed_copies(a[0], a[1], out, a[8]),
    aten.convolution_backward.default: lambda a, _: _transposed_copies(a[1], a[2], a[0], a[9]),
    **{
        getattr(aten, f"_scaled_dot_product_{kernel}_attention_backward").default: (
            lambda args, _: _attention_backward(*args)
        )
        for kernel in ("flash", "efficient", "cudnn")
    },
}


def scratch_bytes(op: Op, args: tuple[Any, ...], result: Any) -> int:
    return _FORMULAS[op](args, result) if op in _FORMULAS else 0
