"""``enable()``: it turns the route inside Inductor on, and sets the other routes' defaults."""

from typing import Any, Self

from ._routes.defaults import SWITCH, checked_options
from ._shared.life_cycle import Handle


def enable(**options: Any) -> Handle:
    """Fuse regions in each later Inductor compile.

    The options are ``deny``, ``max_regions``, ``noncontiguous``, ``specialize``, ``channels_last``
    and ``cuda_graphs``. While they are in force, they are also the defaults of ``backend="dvm"``
    and of ``fuse``.
    """
    return SWITCH.enable(checked_options(options))


def disable() -> None:
    """Undo every ``enable()``. Graphs that are already compiled stay as they are."""
    SWITCH.disable()


def is_enabled() -> bool:
    return SWITCH.is_enabled()


class DvmGraphFusionPatch:
    """``enable()`` as a class. Its methods work on the class itself and on an instance."""

    def __init__(self, **options: Any) -> None:
        checked_options(options)
        self._handles: list[Handle] = []
        self._options = options
        # An instance's methods use its options, and undo only what it did.
        self.enable = self._enable  # type: ignore[method-assign]
        self.disable = self._disable  # type: ignore[method-assign]

    @staticmethod
    def enable(**options: Any) -> Handle:
        return enable(**options)

    @staticmethod
    def disable() -> None:
        disable()

    def _enable(self, **options: Any) -> Handle:
        self._handles.append(enable(**{**self._options, **options}))
        return self._handles[-1]

    def _disable(self) -> None:
        while self._handles:
            self._handles.pop().disable()

    def __enter__(self) -> Self:
        self._enable()
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._handles:
            self._handles.pop().disable()
