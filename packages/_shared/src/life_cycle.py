"""The life cycle behind ``enable``, ``disable`` and ``is_enabled``."""

import dataclasses
import threading
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from typing import Any, Generic, Self, TypeVar

Options = TypeVar("Options")


def parse_options(options_class: type[Options], given: Mapping[str, Any]) -> Options:
    """Build a dataclass of options; an unknown name is an error that lists the valid ones."""
    fields = dataclasses.fields(options_class)  # type: ignore[arg-type]
    valid = [field.name for field in fields if field.init]
    for name in given:
        if name not in valid:
            listed = ", ".join(valid) or "(none)"
            raise TypeError(f"unknown option {name!r}; the valid options are: {listed}")
    return options_class(**given)


def check_choice(option: str, value: object, choices: Collection[object]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"unknown value {value!r} for {option}; the valid values are: {listed}")


class Handle:
    """One call of ``enable()``. Leaving its ``with`` block undoes that call alone."""

    def __init__(self, release: Callable[["Handle"], None]) -> None:
        self._release = release

    def disable(self) -> None:
        self._release(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.disable()


class Switch(Generic[Options]):
    """Keeps patches installed, for the whole process, while any handle is open.

    ``install`` enters its patches on the stack that it is given, so a failure half way undoes
    them. The patches read ``options``, which are those of the newest open handle.
    """

    def __init__(self, install: Callable[[ExitStack], None]) -> None:
        self._install = install
        self._lock = threading.RLock()
        self._open: dict[Handle, Options] = {}
        self._patches = ExitStack()
        self.options: Options | None = None

    def enable(self, options: Options) -> Handle:
        with self._lock:
            if not self._open:
                with ExitStack() as patches:
                    self._install(patches)
                    self._patches = patches.pop_all()
            handle = Handle(self._release)
            self._open[handle] = self.options = options
            return handle

    def disable(self) -> None:
        """Close every open handle."""
        with self._lock:
            for handle in list(self._open):
                self._release(handle)

    def is_enabled(self) -> bool:
        return bool(self._open)

    def _release(self, handle: Handle) -> None:
        with self._lock:
            self._open.pop(handle, None)
            self.options = next(reversed(self._open.values()), None)
            if not self._open:
                self._patches.close()
