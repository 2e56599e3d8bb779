"""Runs the user's real call under all the watchers, and says if it can be replayed."""

import sys
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from .... import _compat
from ..errors import Reason, UnreplayableError
from ..tape import CUSTOM_FUNCTION, Tape
from .dispatch_mode import OpWatcher
from .function_mode import CallWatcher
from .guards import Guards, Path, Source, addresses_in, is_argument, path_text
from .mode_stacks import Modes
from .results import Template
from .session import Session
from .settings import common_settings
from .state import State
from .tracer import Tracer
from .varying import Arithmetic, Key, VaryingNumbers

Root = tuple[Any, tuple[Any, ...], dict[str, Any]]
"""The callable and its arguments. Every path starts here."""


class Recorded(NamedTuple):
    guards: Guards
    graph: Graph
    """Its output is the list of the result's new tensors."""
    inputs: dict[Node, Source]
    constants: dict[Node, torch.Tensor]
    numbers: list[Node]
    arithmetic: Arithmetic | None
    template: Template


class Recorder:
    """For one call."""

    def __init__(self, root: Root, changing: Collection[Key]) -> None:
        self.root, self.changing = root, changing
        self.session = Session(sys._getframe(1))
        self.state = State(root)
        self.tape = Tape(Graph(), self._find_input)
        self.inputs: dict[Node, Source] = {}

    def begin(self) -> bool:
        """Whether it is worth watching the call."""
        try:
            with _compat.without_torch_functions():
                self.numbers = VaryingNumbers(*self.root, self.changing)
                self.state.begin(self.numbers.varying)
            for name, getter in common_settings():
                self.state.guard_setting(name, getter)
            if _compat.is_any_autocast_on():
                self.state.guard_rare_settings()
        except Exception as error:
            self.session.refuse(error)
        return self.session.refusal is None

    def watch(self, call: Callable[..., Any]) -> Any:
        session, (_, args, kwargs) = self.session, self.root
        calls = CallWatcher(session, self.tape, self.state, self.numbers)
        modes = Modes(calls, OpWatcher(session, self.tape))
        self.tracer = Tracer(session, self.state, modes, self.numbers)
        on_call = self.tracer.on_call
        torch.clear_autocast_cache()  # A cast that an earlier call made has no path.
        # Python 3.12 reports opcodes only if some frame asked before tracing began.
        sys._getframe().f_trace_opcodes = self.numbers.is_looking
        modes.push()
        sys.settrace(on_call)
        try:
            return call(*args, **kwargs)
        finally:
            if sys.gettrace() is on_call:
                sys.settrace(None)
            else:
                session.refuse(UnreplayableError("something else took over Python's tracing"))
            modes.remove()

    def finish(self, result: Any) -> Recorded | Reason:
        try:
            if self.session.refusal is None:
                with _compat.without_torch_functions():
                    return self._recorded(result)
        except Exception as error:
            self.session.refuse(error)
        assert self.session.refusal is not None
        return self.session.refusal

    def close(self) -> None:
        """Its parts are in cycles, and hold the user's objects and frame."""
        for part in (self.session, self.state, self.tape, self):
            vars(part).clear()

    def _recorded(self, result: Any) -> Recorded | Reason:
        state, tape, writer = self.state, self.tape, self.state.writer
        arithmetic = self.numbers.finish()
        state.finish(self.numbers.varying)
        if self.tracer.has_id_as_key:
            writer.guard_ids()
        guards = writer.finish(list(self.inputs.values()))
        if (changed := self._changed(guards)) is not None:
            location = self.tracer.location_of(_last_name(changed))
            return Reason(f"it changes {path_text(changed)}", location)

        tensors: list[torch.Tensor] = []
        template = Template(result, state.sources, tensors)
        guards.ask_for(template.sources)
        if self.tracer.has_id_as_key and any(addresses_in(template.constants)):
            raise UnreplayableError("it returns what may be an id()")
        outputs = [tape.node(tensor) for tensor in tensors]
        for node, tensor in zip(outputs, tensors, strict=True):
            if tensor.requires_grad:
                tape.note_gradient(node, tensor)
        made = [node for node in tape.graph.nodes if node.op != "placeholder"]
        if state.has_custom_function and any(n.meta.get("requires_grad") for n in made):
            raise UnreplayableError(CUSTOM_FUNCTION)
        tape.graph.output(outputs)
        numbers = list(self.numbers.nodes)
        return Recorded(
            guards, tape.graph, self.inputs, tape.constants, numbers, arithmetic, template
        )

    def _changed(self, guards: Guards) -> Path | None:
        """The guards were written before each object could change, so they must hold now."""
        writer = self.state.writer
        loaded = guards.match(self.root)
        if loaded is None:
            return guards.difference(self.root)
        for source, found in zip(writer.distinct, loaded[1], strict=True):
            if found is not writer.loaded[source]:
                return writer.loaded_paths[source]
        for function, misses, path in self.state.caches:
            if function.cache_info().misses != misses:
                return path
        return None

    def _find_input(self, tensor: torch.Tensor) -> Node:
        source = self.state.sources.get(id(tensor))
        if source is None or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise UnreplayableError(f"it uses a {type(tensor).__name__} that no ATen op made")
        node = self.tape.placeholder(tensor)
        node.meta["is_persistent"] = not is_argument(self.state.writer.loaded_paths[source])
        self.inputs[node] = source
        self.tape.bind(tensor, node)
        return node


def _last_name(path: Path) -> Any:
    while not isinstance(path, str):
        if path[1] == ".{}" or str(path[0][-1]) in ("_buffers", "_parameters", "_modules"):
            return path[2]
        path = path[0]
    return path
