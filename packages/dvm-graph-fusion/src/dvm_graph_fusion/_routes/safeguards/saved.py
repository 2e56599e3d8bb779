"""Keeps autograd's checks of the tensors that a compiled forward saves."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from ... import _compat
from . import hooks


def tracked_results() -> contextlib.AbstractContextManager[None]:
    """A result that is a view of a saved tensor must share its version counter."""
    return hooks.MAKE_AUTOGRAD_FUNCTION.around(
        functools.partial(_compat.with_other_forward, _detaching_views)
    )


def _detaching_views(forward: Callable[[list[Any]], Any], metadata: Any) -> Callable[..., Any]:
    """AOTAutograd would hide each view under ``_unsafe_view``, which starts a new counter.

    ``detach`` also lets the caller write to it, and keeps the counter.
    """
    first_result = metadata.num_mutated_inp_runtime_indices
    views = [first_result + index for index in metadata.unsafe_view_out_indices]
    if not views:
        return forward
    metadata.num_unsafe_view_outputs = 0

    @functools.wraps(forward)
    def run(inputs: list[Any]) -> list[Any]:
        results = list(forward(inputs))
        for position in views:
            results[position] = results[position].detach()
        return results

    return run
