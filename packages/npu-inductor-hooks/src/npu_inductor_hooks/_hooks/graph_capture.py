"""What NPU graph capture cannot take, beyond what Inductor refuses on every device."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from .. import _compat
from .._compat import Target
from .._ledger import LEDGER
from .._shared.life_cycle import Handle
from .base import Around, Hook

# Ops are named without their overloads, so that each entry covers them all.
_INDEX_PUTS = (
    *("aten.index_put", "aten.index_put_", "aten._unsafe_index_put"),
    *("aten._index_put_impl", "aten._index_put_impl_"),
)
_SCATTERS = (
    *("aten.scatter", "aten.scatter_", "aten.scatter_add", "aten.scatter_add_"),
    *("aten.scatter_reduce", "aten.scatter_reduce_", "aten._unsafe_masked_index_put_accumulate"),
)
_NEVER_CAPTURED = {
    "it saves or sets the RNG state": ("run_and_save_rng_state", "run_with_rng_state"),
    "it reads a scalar on the host": (
        *("aten._local_scalar_dense", "aten.item", "aten.is_nonzero", "aten.equal"),
        "aten._assert_scalar",
    ),
    "it is a fake-quantisation observer": (
        "aten._fused_moving_avg_obs_fq_helper",
        "aten._fused_moving_avg_obs_fq_helper_functional",
    ),
    "it works on jagged tensors": (
        *("fbgemm.dense_to_jagged", "fbgemm.jagged_to_padded_dense"),
        *("aten._jagged_to_padded_dense_forward", "aten._padded_dense_to_jagged_forward"),
    ),
}
_REASONS = {op: reason for reason, ops in _NEVER_CAPTURED.items() for op in ops}


def _tensors(nodes: Iterable[Any]) -> Iterator[Any]:
    import torch

    values = _compat.tree_leaves([getattr(node, "meta", {}).get("val") for node in nodes])
    return (value for value in values if isinstance(value, torch.Tensor))


def _why_not_captured(node: Any) -> str | None:
    import torch

    if node.op != "call_function":
        return None
    op = str(getattr(node.target, "overloadpacket", node.target))
    if op in _INDEX_PUTS:
        indices = node.args[1] if len(node.args) > 1 else node.kwargs["indices"]
        if any(index.dtype in (torch.bool, torch.uint8) for index in _tensors(indices)):
            return "a mask as an index needs a count on the host"
    if op in (*_INDEX_PUTS, *_SCATTERS) and torch.are_deterministic_algorithms_enabled():
        return "its deterministic form cannot be captured"
    return _REASONS.get(op)


def _is_for_another_accelerator(graph: Any) -> bool:
    devices = {tensor.device.type for tensor in _tensors(graph.nodes)} - {"cpu", "meta"}
    return bool(devices) and "npu" not in devices


def _is_unsafe(original: Callable[[Any], bool], fx_node: Any) -> bool:
    reason = _why_not_captured(fx_node)
    if reason is None or _is_for_another_accelerator(fx_node.graph):
        return original(fx_node)
    LEDGER.declined(f"graph capture of {fx_node.target}", reason)
    return True


class _GraphCapture(Hook):
    name = "get_first_incompatible_cudagraph_node"

    def wraps(self) -> Mapping[Target, Around]:
        # Every copy of the check asks this of each node, and so does graph partitioning.
        return {_compat.IS_UNSAFE_TO_CAPTURE: _is_unsafe}


_HOOK = _GraphCapture()


def patch_get_first_incompatible_cudagraph_node() -> Handle:
    """Keep out of graph capture the ops that an NPU cannot replay."""
    return _HOOK.enable()
