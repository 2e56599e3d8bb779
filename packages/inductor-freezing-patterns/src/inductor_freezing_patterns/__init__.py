"""Inference freezing for torch.compile that is correct and fast."""

from ._api import disable, enable, freezing_passes, is_enabled, report
from ._passes.patterns import register_binary_folding_pattern, register_freezing_graph_pattern

__all__ = [
    "disable",
    "enable",
    "freezing_passes",
    "is_enabled",
    "register_binary_folding_pattern",
    "register_freezing_graph_pattern",
    "report",
]
