"""oneDNN's matrix product."""

import torch


def cpu_matmul_precision() -> str:
    return torch._C._get_fp32_precision_getter("mkldnn", "matmul")


def has_onednn_linear() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_sums_in_blocks() -> bool:
    """That of later versions adds a product's terms one by one, so its error grows with them.

    A probe would not show it for certain, as threads may share a sum.
    """
    major, minor, *_ = torch.__version__.split(".")
    return (int(major), int(minor)) <= (2, 13)


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """It takes ordinary tensors, and keeps no packed copy of the weight."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
