"""Decides which of Dynamo's graphs are frozen, and rewrites attention in all of them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from .. import _compat
from .._attention import rewrite_attention
from .._ledger import LEDGER
from .._options import Options
from .._weights.watch import WATCHES

# A frozen graph serves one set of tensors, so the last of Dynamo's slots get graphs that serve any.
UNFROZEN_SLOTS = 2


def is_parameter_freezing(original: Callable[[], bool]) -> bool:
    """While Dynamo traces: whether weights become attributes of the graph, rather than inputs."""
    if original():
        return True
    trace = _compat.current_trace()
    return (
        trace is not None
        and not torch.is_grad_enabled()
        and _compat.is_inductor_inference(trace)
        and _compat.cache_slots_left(trace) > UNFROZEN_SLOTS
    )


def call_backend(
    get_options: Callable[[], Options],
    original: Callable[..., Any],
    trace: Any,
    gm: GraphModule,
    *args: Any,
) -> Any:
    """Every backend is called from here, so this is before AOTAutograd and its cache key."""
    if not trace.export:
        rewrite_attention(gm, get_options())
    if not _compat.is_inductor_inference(trace):
        return original(trace, gm, *args)
    _compat.guard_identities(trace, gm)
    weights = [*gm.parameters(), *gm.buffers()]
    if obstacle := _obstacle_to_freezing(trace, weights):
        LEDGER.declined("freezing", obstacle)
        settings = {"freezing": False} if _compat.has_sharded_weights(trace) else {}
    else:
        # Freezing turns the AOTAutograd cache off, which a graph without weights need not pay.
        settings = {"freezing": True} if weights else {}
    with _compat.inductor_config().patch(settings):
        return original(trace, gm, *args)


def reset(original: Callable[[], None]) -> None:
    """Dynamo forgets its graphs, but keeps their guards for as long as the models live."""
    original()
    for watch in list(WATCHES):
        watch.expire("the compiler has been reset")


def _obstacle_to_freezing(trace: Any, weights: Sequence[torch.Tensor]) -> str | None:
    if _compat.has_sharded_weights(trace):
        return "FSDP refills its weights without a trace"
    if _compat.inductor_config().freezing:
        return None
    if _compat.cache_slots_left(trace) <= UNFROZEN_SLOTS:
        return "the function is close to Dynamo's recompile limit"
    if any(w.device.type not in ("cpu", "cuda") or _compat.is_fake(w) for w in weights):
        return "the weights are not on the CPU or CUDA"
    return None
