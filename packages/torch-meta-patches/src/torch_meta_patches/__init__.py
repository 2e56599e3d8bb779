"""Run any PyTorch model on the meta device, with true dtypes, FLOPs and memory."""

from ._assumptions import AssumedValueWarning, UnknownValueError
from ._autocast import support_autocast_for_meta
from ._compiler import (
    patch_fallback_node_due_to_unsupported_type,
    prepare_freezing,
    specialize_float,
)
from ._device import behave_like_device
from ._lifecycle import disable, enable, is_enabled, patch_torch, report
from ._masked_scatter import patch_masked_scatter
from ._measure import measure
from ._sub_byte import patch_dtype_abbrs, patch_dtype_to_type
from ._values import assume_unknown_values, track_known_values

__all__ = [
    "AssumedValueWarning",
    "UnknownValueError",
    "assume_unknown_values",
    "behave_like_device",
    "disable",
    "enable",
    "is_enabled",
    "measure",
    "patch_dtype_abbrs",
    "patch_dtype_to_type",
    "patch_fallback_node_due_to_unsupported_type",
    "patch_masked_scatter",
    "patch_torch",
    "prepare_freezing",
    "report",
    "specialize_float",
    "support_autocast_for_meta",
    "track_known_values",
]
