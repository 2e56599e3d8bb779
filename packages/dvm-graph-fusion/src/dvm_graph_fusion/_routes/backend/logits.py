"""Has a loss save its 16-bit logits, where eager saves their float32 log-probabilities."""

from collections.abc import Collection

import torch
from torch.fx import Graph
from torch.utils.checkpoint import CheckpointPolicy

from ..._frontend.description import describe
from ..._frontend.effects import before_views

aten = torch.ops.aten


def save_narrow_logits(joint: Graph, denied: Collection[str]) -> None:
    if str(aten._log_softmax.default) in denied:
        return
    for logs in joint.find_nodes(op="call_function", target=aten._log_softmax.default):
        cast = before_views(logs.all_input_nodes[0])
        if cast.target is not aten._to_copy.default or "recompute" in logs.meta | cast.meta:
            continue
        (logits,) = cast.all_input_nodes
        if describe(logits).torch_dtype.itemsize >= describe(logs).torch_dtype.itemsize:
            continue
        # Eager does not save the logits, so the user may write to them.
        with joint.inserting_before(cast):
            copy = joint.call_function(aten.clone.default, (logits,))
        copy.meta = cast.meta | {
            "val": logits.meta["val"].clone(),
            "tensor_meta": logits.meta.get("tensor_meta"),
            "recompute": CheckpointPolicy.MUST_SAVE,
        }
        cast.replace_input_with(logits, copy)
        cast.meta["recompute"] = logs.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
