"""What Dynamo and Inductor need for graphs of meta tensors."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
import torch.fx

from .._compat import DESCRIBE_CACHED_GRAPH, UNSUPPORTED_TYPE_CHECK, dynamo_default
from .._dispatch.holding import Patch
from .._dispatch.interception import tensors_in


def separate_cache_entries(
    name: str, describe_state: Callable[[], object]
) -> AbstractContextManager[None]:
    """Put a patch's state into the cache keys of meta graphs, and of no others."""
    from .._shared.passes import package_digest  # It imports Inductor, which takes a second.

    def describe(original: Callable[..., None], details: Any, *args: Any, **kwargs: Any) -> None:
        original(details, *args, **kwargs)
        inputs = args[1] if len(args) > 1 else kwargs.get("example_inputs")
        if any(tensor.device.type == "meta" for tensor in tensors_in(inputs)):
            setattr(details, f"meta_patch_{name}", f"{package_digest()}:{describe_state()!r}")

    return DESCRIBE_CACHED_GRAPH.wrapped(describe)


def _blocks_patterns(
    original: Callable[..., bool], node: torch.fx.Node, allow_cpu_inputs: bool = True
) -> bool:
    # Only the pattern matcher passes False. Lowering must go on leaving meta ops to eager.
    if not allow_cpu_inputs:
        tensors = list(tensors_in([n.meta.get("val") for n in (node, *node.all_input_nodes)]))
        if any(tensor.is_meta for tensor in tensors):
            return any(tensor.is_complex() or tensor.is_sparse for tensor in tensors)
    return original(node, allow_cpu_inputs)


def _install_pattern_matching(patches: ExitStack) -> None:
    patches.enter_context(UNSUPPORTED_TYPE_CHECK.wrapped(_blocks_patterns))
    patches.enter_context(separate_cache_entries("patterns", lambda: True))


def _dynamo_setting(name: str) -> Patch[None]:
    return Patch(lambda patches: patches.enter_context(dynamo_default(name, True)))


_pattern_matching: Patch[None] = Patch(_install_pattern_matching)
_specialize_float = _dynamo_setting("specialize_float")
_prepare_freezing = _dynamo_setting("prepare_freezing")


@contextmanager
def patch_fallback_node_due_to_unsupported_type() -> Iterator[None]:
    """Let Inductor's pattern matcher rewrite meta graphs. Real devices keep their check."""
    with _pattern_matching.held(None):
        yield


@contextmanager
def specialize_float() -> Iterator[None]:
    """Have Dynamo put Python floats into graphs as constants, on every device."""
    with _specialize_float.held(None):
        yield


@contextmanager
def prepare_freezing() -> Iterator[None]:
    """Have Dynamo make parameters attributes of the graph instead of inputs, on every device."""
    with _prepare_freezing.held(None):
        yield
