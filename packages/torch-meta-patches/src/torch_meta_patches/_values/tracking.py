"""The patches for known and unknown values."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from .._compat import CUSTOM_OP_WROTE, Op, in_fake_mode, is_plain, never_compiled
from .._dispatch.holding import Patch
from .._dispatch.interception import Arguments, Depth, Keywords, Proceed, intercepting, tensors_in
from .._shared.patching import wrapped
from . import assumptions, literals, twins
from .data_dependent import HANDLERS, Request
from .deferred_ops import record

DEFAULT_MAX_KNOWN_ELEMENTS = 2**24


def check_limit(value: object) -> None:
    if type(value) is not int or value < 0:
        raise ValueError(f"max_known_elements must be a whole number, 0 or more, not {value!r}")


def _limit() -> int:
    limit = _tracking.options
    return DEFAULT_MAX_KNOWN_ELEMENTS if limit is None else limit


def _track(op: Op, args: Arguments, kwargs: Keywords, proceed: Proceed) -> Any:
    limit = _limit()
    if handler := HANDLERS.get(op):
        return handler(Request(op, args, kwargs, proceed, limit))
    result = proceed(args, kwargs)
    record(op, args, kwargs, result, limit)
    assumptions.presume(op, args, kwargs, result, limit)
    return result


def _forget_what_a_custom_op_wrote(increment_version: Callable[[Any], None], written: Any) -> None:
    for tensor in tensors_in(written):
        if tensor.is_meta and is_plain(tensor) and not in_fake_mode():
            twins.forget(tensor)
    increment_version(written)


def _format(original: Callable[..., str], tensor: torch.Tensor, spec: str) -> str:
    """A real scalar formats as its number, and models build names that way."""
    is_meta_scalar = type(tensor) is torch.Tensor and tensor.is_meta and tensor.dim() == 0
    if is_meta_scalar and (spec or twins.view_of(tensor) is not None):
        return format(tensor.item(), spec)
    return original(tensor, spec)


def _install(patches: ExitStack) -> None:
    patches.callback(twins.forget_all)  # Writes go unseen from then on.
    patches.enter_context(intercepting(Depth.VALUES, _track))
    literals.install(patches, _limit)
    patches.enter_context(wrapped(torch.Tensor, "__format__", never_compiled(_format)))
    patches.enter_context(CUSTOM_OP_WROTE.wrapped(_forget_what_a_custom_op_wrote))


_tracking: Patch[int] = Patch(_install)


@contextmanager
def track_known_values(max_known_elements: int = DEFAULT_MAX_KNOWN_ELEMENTS) -> Iterator[None]:
    """Meta tensors whose values follow from the inputs keep them, up to the given size.

    Move the inputs to meta inside the block: before it, their values are lost.
    """
    check_limit(max_known_elements)
    with _tracking.held(max_known_elements):
        yield


@contextmanager
def assume_unknown_values(assume: str = "balanced", strict: bool = False) -> Iterator[None]:
    """Where an op needs unknown values, assume them, warn once and list it in ``report()``.

    ``"balanced"`` spreads choices such as expert routing evenly and takes anything else as
    nonzero; ``"nonzero"`` does only the latter. ``strict`` raises ``UnknownValueError`` instead.
    Known values are tracked too, so that nothing is assumed needlessly.
    """
    policy = assumptions.Policy(assume, strict)
    with _tracking.held(_limit()), assumptions.policy.held(policy):
        yield
