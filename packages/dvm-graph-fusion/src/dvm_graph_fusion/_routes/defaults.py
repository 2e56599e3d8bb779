"""The options that ``enable()`` has put in force, which are every route's defaults."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .._frontend.rules import overloads_named
from .._options import Options
from .._shared.life_cycle import Switch, parse_options
from .inductor.hooks import install

SWITCH: Switch[Options] = Switch(lambda patches: install(patches, current_options))


def current_options() -> Options:
    return SWITCH.options or Options()


def checked_options(given: Mapping[str, Any]) -> Options:
    """With ``deny`` in one form, so that the same choice gives the same cache key."""
    options = parse_options(Options, given)
    denied = {overload for name in options.deny for overload in overloads_named(name)}
    return replace(options, deny=tuple(sorted(denied)))
