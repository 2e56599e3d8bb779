"""Inference freezing for torch.compile that keeps eager's results."""

from ._passes.user_patterns import register_binary_folding_pattern, register_freezing_graph_pattern
from ._report import report
from ._standalone import freezing_passes
from ._switch import disable, enable, is_enabled

__all__ = [
    "disable",
    "enable",
    "freezing_passes",
    "is_enabled",
    "register_binary_folding_pattern",
    "register_freezing_graph_pattern",
    "report",
]
