"""Eager PyTorch's exact random numbers, fused by torch.compile."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from ._settings import LEDGER, Options
from ._shared.life_cycle import Handle, Switch, parse_options
from ._shared.reporting import Report

if TYPE_CHECKING:
    import torch.fx

__all__ = ["disable", "enable", "is_enabled", "replace_random_passes", "report"]


def _current_options() -> Options:
    return _switch.options or Options()


def _install(patches: ExitStack) -> None:
    from ._capture import hooks  # Imported late: it registers operators with torch.

    hooks.install(patches, _current_options)


_switch: Switch[Options] = Switch(_install)


def enable(**options: Any) -> Handle:
    """Replace the random ops in later Inductor compiles. The handle is a context manager.

    ``stream="eager"`` (the default) draws the bits that eager PyTorch draws.
    ``stream="portable"`` draws Philox numbers that are the same on the CPU and the GPU.
    """
    return _switch.enable(parse_options(Options, options))


def disable() -> None:
    """Undo every ``enable()``. Functions that are already compiled keep their stream."""
    _switch.disable()


def is_enabled() -> bool:
    return _switch.is_enabled()


def report() -> Report:
    """The random ops that were fused, and those left to ATen with the reason."""
    return LEDGER.report()


def replace_random_passes(gm: "torch.fx.GraphModule") -> int:
    """Rewrite a graph of ATen ops, such as ``make_fx`` gives, in place; count its random ops.

    The stream is that of the newest ``enable()``, or the eager stream if there is none.
    """
    from ._codegen import lowering  # noqa: F401 (lets Inductor compile the result)
    from ._rewriting.rewrite import replace_random_ops

    count = replace_random_ops(gm.graph, _current_options())
    gm.recompile()
    return count
