"""What the suites for ``fuse`` share: models as people use them, and counting replays."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import models
import torch
from harness import Row, float_dtype, heat

import dvm_graph_fusion as dvm


def load(name: str, task: str, device: str) -> tuple[Any, Any, torch.Tensor]:
    """A model with its task's head, a twin that has the same weights and stays eager, an input."""
    import transformers

    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    with torch.device(device):
        model, x = models.build(name, task, device, head=True)
    model.to(float_dtype(device)).train(task == "training")
    return model, copy.deepcopy(model, {id(p): p for p in model.parameters()}), x


def padding_mask(ids: torch.Tensor) -> torch.Tensor:
    """The first row is full, and the last half padding."""
    rows, length = ids.shape
    lengths = torch.linspace(length, length // 2, rows, device=ids.device)
    return (torch.arange(length, device=ids.device) < lengths[:, None]).long()


def settle(call: Callable[[], Any], device: str, calls: int = 8) -> None:
    """Runs something until its specialized builds are in use, and in its CUDA graphs."""
    heat(call, device, calls)
    if device == "cuda":
        heat(call, device, calls)  # A capture may start further builds.
        for _ in range(calls):
            call()


def replays(case: str) -> Row:
    """Over the whole process. More than one callable means that a model fell to its children."""
    callables = dvm.report().callables
    reasons = [(entry.name, reason) for entry in callables for reason in entry.reasons]
    for name, reason in sorted(reasons, key=lambda pair: -pair[1].count)[:3]:
        print(
            f"{case}: {name}, {reason.count} x {reason.subject}: {reason.detail}", file=sys.stderr
        )
    calls, replayed = sum(c.calls for c in callables), sum(c.replayed for c in callables)
    return {"share replayed": replayed / max(calls, 1), "callables": len(callables)}
