"""Watches the Python of one call, and hands each line to the state before it first runs."""

import enum
import functools
import inspect
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch

from .... import _compat
from ..errors import UnreplayableError
from .line_names import Line, lines_of
from .mode_stacks import Modes
from .session import OUR_FOLDER, TORCH_FOLDER, Session, is_users
from .state import State, is_module_init
from .varying import VaryingNumbers

Trace = Callable[[FrameType, str, Any], Any]

# They only take a call to the dispatcher, or from there to a mode.
_DISPATCHING = (TORCH_FOLDER + "_ops.py", TORCH_FOLDER + "_library/")
_DEVICE_MODE_FILE = TORCH_FOLDER + "utils/_device.py"
# Once torch.compile has run, it wraps two of Module's methods, to tag each new module in a table
# that only Dynamo reads.
_TAGGING_FILE = TORCH_FOLDER + "_dynamo/mutation_guard.py"
_TAGGING_WRAPPERS = ("patched_init", "patched_setstate")


@functools.cache
def _trusted() -> set[CodeType]:
    """Functions of their arguments and of guarded settings, though their code does not show it."""
    functions: list[Any] = [torch.autocast.__init__, torch.autocast.__enter__]
    functions += [torch.autocast.__exit__, torch.overrides.handle_torch_function]
    functions += [torch.cuda.is_available, torch.cuda.is_bf16_supported, torch.cuda.current_device]
    functions += [torch.cuda.get_device_capability, torch.cuda.is_current_stream_capturing]
    functions += [torch.get_default_device, torch.Tensor.__hash__, enum.Enum.__hash__]
    functions += _compat.forwarding_functions()
    return {one.__code__ for one in [*functions, inspect.signature] if inspect.isfunction(one)}


class Tracer:
    def __init__(
        self, session: Session, state: State, modes: Modes, numbers: VaryingNumbers
    ) -> None:
        self.session, self.state, self.modes, self.numbers = session, state, modes, numbers
        self.has_id_as_key = False
        self._traces: dict[tuple[int, int], Trace | None] = {}
        self._kept: list[Any] = []
        self._stores: dict[str, str] = {}
        self._mentions: dict[str, str] = {}

    def location_of(self, name: Any) -> str:
        """The user's line that assigns to this name, or else that uses it."""
        return self._stores.get(name) or self._mentions.get(name, "")

    def on_call(self, frame: FrameType, event: str, arg: Any) -> Trace | None:
        session = self.session
        if session.is_paused:
            return None
        if session.refusal:
            return self._leave(frame, event, arg)
        if self.modes.is_hidden:
            self.modes.show()
        key = id(frame.f_code), id(frame.f_globals)
        try:
            if key not in self._traces:
                self._kept += frame.f_code, frame.f_globals
                self._traces[key] = self._trace_for(frame.f_code)
            trace = self._traces[key]
            if frame.f_code is inspect.signature.__code__:
                self._guard_defaults(frame.f_locals["obj"])
            if is_module_init(frame) and id(frame.f_locals["self"]) in self.state.sources:
                raise UnreplayableError("it initialises a module again")
            if trace and self.numbers.is_looking:
                trace = self.numbers.on_call(frame, trace)
        except Exception as error:
            session.refuse(error)
            return self._leave
        return trace and trace(frame, event, arg)

    def _guard_defaults(self, function: Any) -> None:
        function = inspect.unwrap(getattr(function, "__func__", function))
        if inspect.isfunction(function):
            self.state.enter(function.__code__)

    def _trace_for(self, code: CodeType) -> Trace | None:
        filename = code.co_filename
        if filename.startswith(OUR_FOLDER):
            self.state.enter(code)  # A fused function's closure has the user's.
            return None
        if filename == _DEVICE_MODE_FILE and code.co_name not in ("__enter__", "__exit__"):
            return None
        if filename.startswith(TORCH_FOLDER) and code.co_qualname == "Function.apply":
            return None
        if code in _trusted() and code.co_qualname.startswith("autocast."):
            self.state.guard_rare_settings()
        if code in _trusted() or filename.startswith(_DISPATCHING):
            return self._skip
        if filename == _TAGGING_FILE and code.co_name == "tag":
            return self._skip
        self.state.enter(code)
        if filename == _TAGGING_FILE and code.co_name in _TAGGING_WRAPPERS:
            return None
        return self._line_watcher(code)

    def _skip(self, frame: FrameType, event: str, arg: Any) -> Trace:
        frame.f_trace_lines = False
        self.session.is_paused = event != "return"
        return self._skip

    def _leave(self, frame: FrameType, event: str, arg: Any) -> Trace | None:
        """The rest of a refused call runs unwatched."""
        if self.modes.is_hidden:
            self.modes.show()
        if self.modes.leave(keeps_function_mode=any(map(_may_call_a_mode, self.session.frames()))):
            sys.settrace(None)
            return None
        return self._leave

    def _line_watcher(self, code: CodeType) -> Trace:
        session, modes, unseen = self.session, self.modes, dict(lines_of(code))
        may_hide = "handle_torch_function" not in code.co_names

        def watch(frame: FrameType, event: str, arg: Any) -> Trace | None:
            if modes.is_hidden:
                modes.show()
            line = unseen.get(frame.f_lineno)
            if line is not None and session.refusal is None:
                hides = may_hide and _asks_for_modes(line)
                self._before_line(line, frame)
                if not hides:
                    del unseen[frame.f_lineno]
                elif event == "line":
                    self.state.guard_rare_settings()  # Its functions go unseen.
                    modes.hide()
            if session.refusal:
                return self._leave(frame, event, arg)
            return frame.f_trace or watch

        return watch

    def _before_line(self, line: Line, frame: FrameType) -> None:
        try:
            with _compat.without_torch_functions():
                self.state.before_line(line, frame)
        except Exception as error:
            self.session.refuse(error)
        self.has_id_as_key |= line.has_id_as_key
        if is_users(filename := frame.f_code.co_filename):
            location = f"{filename}:{frame.f_lineno}"
            self._stores.update(dict.fromkeys(line.stored, location))
            for name in (*line.attributes, *line.enclosed, *(chain.root for chain in line.chains)):
                self._mentions.setdefault(name, location)


def _may_call_a_mode(frame: FrameType) -> bool:
    """It may have seen that there is one."""
    return "handle_torch_function" in frame.f_code.co_names


def _asks_for_modes(line: Line) -> bool:
    names = [name for chain in line.chains for name in (chain.root, *chain.attributes)]
    return any(name.startswith("has_torch_function") for name in names)
