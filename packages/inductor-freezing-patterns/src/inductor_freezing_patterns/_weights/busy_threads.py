"""A write shows when it starts. These are the threads in which one may not have finished."""

import sys
import threading
import time
from types import FrameType
from typing import Any

from .. import _compat

LONGEST_WRITE_SECONDS = 10.0
_PACKAGE = __name__.partition(".")[0]


class PossibleWriters:
    def __init__(self) -> None:
        self._places: dict[int, tuple[Any, ...]] = {}
        self._deadline = 0.0

    def __bool__(self) -> bool:
        return bool(self._places)

    def note_other_threads(self) -> None:
        self._places = _places()
        self._deadline = time.monotonic() + LONGEST_WRITE_SECONDS

    def has_one_finished(self) -> bool:
        """Whether a thread has left the instruction that it was in. It is then forgotten."""
        if not self._places:
            return False
        now = _places() if time.monotonic() < self._deadline else {}
        before = self._places
        self._places = dict(before.items() & now.items())
        return self._places != before


def _places() -> dict[int, tuple[Any, ...]]:
    frames = _compat.thread_frames()
    del frames[threading.get_ident()]
    return {
        thread: (id(frame), frame.f_code, frame.f_lasti)
        for thread, frame in frames.items()
        if _may_be_writing(frame)
    }


def _may_be_writing(frame: FrameType) -> bool:
    """Waiting threads are mostly in the standard library, whose ``run`` methods call anything."""
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    if package in sys.stdlib_module_names:
        return frame.f_code.co_name == "run"
    return package != _PACKAGE
