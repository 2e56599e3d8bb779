"""Says which of a model's modules an op belongs to, in the forward and the backward pass."""

import bisect
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.nn.modules import module as module_hooks

from .._compat import never_compiled, next_node_number, running_node_number


class ModuleAttribution:
    """Finds a backward op's module from the number of its autograd node.

    PyTorch's ``ModuleTracker`` uses tensor hooks instead, which keep activations alive longer.
    """

    def __init__(
        self, model: torch.nn.Module, on_exit: Callable[[torch.nn.Module, str], None]
    ) -> None:
        self._on_exit = on_exit
        self.names = {id(module): name for name, module in model.named_modules()}
        self._thread = threading.get_ident()
        self._running: list[str] = []
        self._first_nodes = [0]
        self._owners = [""]

    def install(self, hooks: ExitStack) -> None:
        before, after = never_compiled(self._before), never_compiled(self._after)
        hooks.enter_context(module_hooks.register_module_forward_pre_hook(before))
        hooks.enter_context(module_hooks.register_module_forward_hook(after, always_call=True))

    def current(self) -> str:
        if self._running:
            return self._running[-1]
        number = running_node_number()
        if number is None:
            return ""
        return self._owners[bisect.bisect_right(self._first_nodes, number) - 1]

    def _follows(self, module: torch.nn.Module) -> bool:
        if torch.compiler.is_compiling():
            return False
        return id(module) in self.names and threading.get_ident() == self._thread

    def _before(self, module: torch.nn.Module, *_: Any) -> None:
        if self._follows(module):
            self._running.append(self.names[id(module)])
            self._note_owner()

    def _after(self, module: torch.nn.Module, *_: Any) -> None:
        if self._follows(module) and self._running:
            self._on_exit(module, self._running.pop())
            self._note_owner()

    def _note_owner(self) -> None:
        self._first_nodes.append(next_node_number())
        self._owners.append(self._running[-1] if self._running else "")
