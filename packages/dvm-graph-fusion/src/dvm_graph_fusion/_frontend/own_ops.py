"""Two ops of our own: max pooling that gives offsets in place of indices, and its backward.

An offset takes one byte, and counts the elements of its window row by row. These kernels run only
where a region is given up after all.
"""

from typing import Any

import torch

aten = torch.ops.aten

_WINDOWS = "int[2] kernel_size, int[2] stride, int[2] padding, int[2] dilation, bool ceil_mode"


def indices_from_offsets(offsets: torch.Tensor, width: int, *windows: Any) -> torch.Tensor:
    window, stride, padding, dilation, _ = windows
    tops, lefts = _corners(offsets, stride, padding)
    rows = tops + offsets.long() // window[1] * dilation[0]
    return rows * width + lefts + offsets.long() % window[1] * dilation[1]


def _corners(pooled: torch.Tensor, stride: Any, padding: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The row and the column at which each window starts."""
    tops, lefts = (
        torch.arange(count, device=pooled.device) * step - margin
        for count, step, margin in zip(pooled.shape[-2:], stride, padding, strict=True)
    )
    return tops[:, None], lefts


def _forward(image: torch.Tensor, *windows: Any) -> tuple[torch.Tensor, torch.Tensor]:
    window, stride, padding, dilation, _ = windows
    maxima, indices = aten.max_pool2d_with_indices(image, *windows)
    tops, lefts = _corners(indices, stride, padding)
    rows = (indices // image.shape[-1] - tops) // dilation[0]
    columns = (indices % image.shape[-1] - lefts) // dilation[1]
    return maxima, torch.empty_like(indices, dtype=torch.uint8).copy_(rows * window[1] + columns)


def _backward(
    grad: torch.Tensor, offsets: torch.Tensor, size: Any, is_channels_last: bool, *windows: Any
) -> torch.Tensor:
    image = torch.empty(
        (*grad.shape[:-2], *size),
        dtype=grad.dtype,
        device=grad.device,
        memory_format=torch.channels_last if is_channels_last else torch.contiguous_format,
    )
    # ATen does not check the indices that it writes to.
    indices = indices_from_offsets(offsets, size[1], *windows).clamp(0, size[0] * size[1] - 1)
    return aten.max_pool2d_with_indices_backward(grad, image, *windows, indices)


_library = torch.library.Library("dvm", "FRAGMENT")
_library.define(f"max_pool_with_offsets(Tensor self, {_WINDOWS}) -> (Tensor, Tensor)")
_library.define(
    "max_pool_backward(Tensor grad_output, Tensor offsets, int[2] size, bool is_channels_last,"
    f" {_WINDOWS}) -> Tensor"
)
_library.impl("max_pool_with_offsets", _forward, "CompositeExplicitAutograd")
_library.impl("max_pool_backward", _backward, "CompositeExplicitAutograd")

MAX_POOL_WITH_OFFSETS = torch.ops.dvm.max_pool_with_offsets.default
MAX_POOL_BACKWARD = torch.ops.dvm.max_pool_backward.default
