"""Patterns that users add to the pipeline."""

import collections
from collections.abc import Callable
from typing import Any

from .. import _compat

Handler = Callable[..., Any]

BINARY_FOLDING = -1
PASSES: dict[int, Any] = collections.defaultdict(lambda: _compat.new_pattern_pass())
"""By pass number."""


def register_freezing_graph_pattern(
    pattern: Any, extra_check: Callable[[Any], bool] | None = None, pass_number: int = 0
) -> Callable[[Handler], Handler]:
    """Decorate ``handler(match, *args, **kwargs)`` to run once in an ordered pattern pass.

    ``pattern`` comes from ``torch._inductor.pattern_matcher``, and ``extra_check(match)`` may
    refuse a match. Within a pass, these patterns run first. Pass 0 then merges layers and packs
    convolutions, and pass 1 packs linears.
    """
    if type(pass_number) is not int or pass_number < 0:
        raise ValueError(f"pass_number must be an integer from 0 up, not {pass_number!r}")
    return _register(pattern, extra_check, pass_number)


def register_binary_folding_pattern(
    pattern: Any, extra_check: Callable[[Any], bool] | None = None
) -> Callable[[Handler], Handler]:
    """Decorate a handler that alternates with constant folding until nothing changes."""
    return _register(pattern, extra_check, BINARY_FOLDING)


def _register(
    pattern: Any, extra_check: Callable[[Any], bool] | None, number: int
) -> Callable[[Handler], Handler]:
    matcher = _compat.pattern_matcher()
    if not isinstance(pattern, matcher.PatternExpr):
        raise TypeError(
            f"pattern must be an Inductor pattern such as CallFunction, not {pattern!r}"
        )
    if extra_check is not None and not callable(extra_check):
        raise TypeError(f"extra_check must be a function of the match, not {extra_check!r}")
    check = extra_check or (lambda match: True)
    return matcher.register_graph_pattern(pattern, check, pass_dict=PASSES[number])
