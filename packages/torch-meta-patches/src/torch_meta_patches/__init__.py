"""Run PyTorch models on the meta device, to predict their dtypes, FLOPs and memory."""

from ._compiler.graphs import (
    patch_fallback_node_due_to_unsupported_type,
    prepare_freezing,
    specialize_float,
)
from ._compiler.sub_byte import patch_dtype_abbrs, patch_dtype_to_type
from ._device.autocast import support_autocast_for_meta
from ._device.imitation import behave_like_device
from ._device.masked_scatter import patch_masked_scatter
from ._ledger import report
from ._measure.measurement import measure
from ._switch import disable, enable, is_enabled, patch_torch
from ._values.assumptions import AssumedValueWarning, UnknownValueError
from ._values.tracking import assume_unknown_values, track_known_values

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
