"""A process-wide patch that several threads can hold, each with options of its own."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Generic, TypeVar

from .._shared.life_cycle import Switch

Options = TypeVar("Options")


class Patch(Generic[Options]):
    """Installed while anybody holds it."""

    def __init__(self, install: Callable[[ExitStack], None]) -> None:
        self._switch: Switch[Options] = Switch(install)
        self._lock = threading.Lock()
        self._holders: tuple[tuple[object, int, Options], ...] = ()

    @contextmanager
    def held(self, options: Options) -> Iterator[None]:
        token = object()
        with self._switch.enable(options):
            with self._lock:
                self._holders += ((token, threading.get_ident(), options),)
            try:
                yield
            finally:
                with self._lock:
                    self._holders = tuple(held for held in self._holders if held[0] is not token)

    @property
    def options(self) -> Options | None:
        """The calling thread's newest options, or else the newest of any thread."""
        holders = self._holders
        this_thread = threading.get_ident()
        for _, thread, options in reversed(holders):
            if thread == this_thread:
                return options
        return holders[-1][2] if holders else None
