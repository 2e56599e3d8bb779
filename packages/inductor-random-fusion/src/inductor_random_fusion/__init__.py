"""Eager PyTorch's exact random numbers under torch.compile, fused on CUDA."""

from ._ledger import report
from ._standalone import replace_random_passes
from ._switch import disable, enable, is_enabled

__all__ = ["disable", "enable", "is_enabled", "replace_random_passes", "report"]
