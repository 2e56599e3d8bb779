"""The options of ``enable()``."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    """There are none: the single hooks are the way to choose."""
