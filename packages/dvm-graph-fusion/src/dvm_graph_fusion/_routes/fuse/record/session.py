"""What the watchers of one call share: whether it can still be replayed, and why not."""

import functools
import os
import sys
import sysconfig
import threading
from collections.abc import Iterator
from types import FrameType

import torch

from ...._targets.extension import native
from ..errors import Reason, explain

OUR_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(os.path.dirname(__file__)))) + os.sep
TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_STANDARD_FOLDER = sysconfig.get_path("stdlib") + os.sep


class Session:
    def __init__(self, outermost: FrameType) -> None:
        self.refusal: Reason | None = None
        self.is_paused = False
        """Inside a function of torch's whose Python is trusted."""
        self.untraced = native().call_untraced
        """For our own code, which is not the user's, and which tracing would slow severalfold."""
        self._outermost = outermost
        self._thread = threading.get_ident()

    @property
    def is_watching(self) -> bool:
        """A backward inside the call takes the modes along to autograd's threads."""
        return self.refusal is None and self._thread == threading.get_ident()

    def refuse(self, error: Exception) -> None:
        if self.refusal is None:
            self.refusal = Reason("", self._location())  # A warning must not be watched.
            self.refusal = self.refusal._replace(text=explain(error))

    def frames(self) -> Iterator[FrameType]:
        """Those inside the call, from the innermost."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._outermost:
            yield frame
            frame = frame.f_back

    def users_frames(self) -> Iterator[FrameType]:
        return (frame for frame in self.frames() if is_users(frame.f_code.co_filename))

    def _location(self) -> str:
        return next((f"{f.f_code.co_filename}:{f.f_lineno}" for f in self.users_frames()), "")


@functools.cache
def is_users(filename: str) -> bool:
    """A library that defines models counts as the user's."""
    if filename.startswith((OUR_FOLDER, TORCH_FOLDER, "<frozen")):
        return False
    return not filename.startswith(_STANDARD_FOLDER) or "-packages" in filename
