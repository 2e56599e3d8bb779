"""Keeps a graph from serving one number's result for another."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ... import _compat
from ..thread_patch import in_this_thread
from .hiding import hidden


@contextlib.contextmanager
def current_numbers() -> Iterator[None]:
    """Tracing may bake in a float, or the value of a zero-dimensional tensor.

    The cache checks neither, so such a graph is not stored. Dynamo checks only the float.
    """
    of_tensors = _compat.tensor_numbers()
    numbers = _compat.float_inputs() | of_tensors.keys()

    def save_if_general(save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if numbers.isdisjoint(_compat.guarded_symbols()):
            save(*args, **kwargs)

    with contextlib.ExitStack() as patches:
        patches.enter_context(in_this_thread(*_compat.FLOATS_TO_TENSORS.place(), _sparing_keywords))
        if numbers:
            # An entry is saved when its backward graph is compiled, which must be while this holds.
            settings = _compat.AOT_CONFIG.get()
            patches.enter_context(settings.patch(force_non_lazy_backward_lowering=True))
            patches.enter_context(in_this_thread(*_compat.SAVE_IN_CACHE.place(), save_if_general))
        yield

    for symbol, source in of_tensors.items():
        if symbol in _compat.guarded_symbols():
            _compat.guard_input(symbol, source)


def _sparing_keywords(
    to_tensors: Callable[..., None], module: torch.fx.GraphModule, *args: Any
) -> None:
    """Before torch 2.16 the pass drops ``alpha`` from an op that it rewrites, so we hide those."""
    ops = torch.ops.aten.add.Tensor, torch.ops.aten.sub.Tensor
    with hidden([n for n in module.graph.nodes if n.target in ops and n.kwargs]):
        to_tensors(module, *args)
