"""Counts elementwise and reduction calls, by the profiler: a dispatch mode would turn ``fuse`` off.

A call counts if its op is tagged pointwise, or is a cast or copy, a reduction, a softmax or a norm,
or the backward of one. Only the outermost call counts. A composite op (``to``, ``linear``,
``dropout``) is judged by the ops that it calls, so a ``to`` that copies nothing is free. What runs
inside any other op (``addmm``, a convolution, an attention kernel) belongs to that op.
"""

import functools
import re
from collections import Counter
from typing import NamedTuple

import torch

COPIES = {"_to_copy", "clone", "copy"}
REDUCTIONS = {
    "all", "amax", "amin", "aminmax", "any", "argmax", "argmin", "count_nonzero", "cumprod",
    "cumsum", "linalg_vector_norm", "logsumexp", "max", "mean", "min", "norm", "prod", "std",
    "std_mean", "sum", "var", "var_mean",
}  # fmt: skip
SOFTMAXES = {"_log_softmax", "_safe_softmax", "_softmax"}
NORMS = {
    "_fused_rms_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training",
    "_weight_norm_interface", "cudnn_batch_norm", "native_batch_norm", "native_group_norm",
    "native_layer_norm",
}  # fmt: skip
REGION_NAME = re.compile("dvm_[0-9a-f]{8}")


class Calls(NamedTuple):
    ops: Counter
    regions: int


@functools.cache
def overloads(op):
    packet = getattr(torch.ops.aten, op, None)
    return [getattr(packet, name) for name in packet.overloads()] if packet else []


@functools.cache
def is_counted(op):
    forward = re.sub("(_|_backward|_backward_data)$", "", op)
    tags = [tag for overload in overloads(op) + overloads(forward) for tag in overload.tags]
    return torch.Tag.pointwise in tags or forward in COPIES | REDUCTIONS | SOFTMAXES | NORMS


@functools.cache
def is_composite(op):
    return any(
        torch._C._dispatch_has_kernel(name)
        and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd")
        for name in (overload.name() for overload in overloads(op))
    )


def counted_ops(events):
    for event in events:
        namespace, _, op = event.name.partition("::")
        if namespace == "aten" and is_counted(op):
            yield op
        elif namespace != "aten" or is_composite(op):
            yield from counted_ops(event.cpu_children)


def count_calls(function):
    """The function's result, and the calls that it made."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = function()
    events = profile.events()
    ops = Counter(counted_ops(event for event in events if event.cpu_parent is None))
    return result, Calls(ops, sum(bool(REGION_NAME.fullmatch(event.name)) for event in events))
