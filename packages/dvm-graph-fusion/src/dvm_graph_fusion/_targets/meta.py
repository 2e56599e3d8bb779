"""The meta device, where a model shows its regions without any weights."""

from collections.abc import Callable
from typing import Any

import torch

from .._ir.program import Program
from .._ir.reference import empty_outputs
from .target import Runner, Target


class MetaTarget(Target):
    def check_available(self) -> None:
        pass

    def runner(self, program: Program) -> Runner:
        return _MetaRunner(program)


class _MetaRunner:
    last_arguments: list[Any] | None = None

    def __init__(self, program: Program) -> None:
        self.program = program

    def callable(self) -> Callable[..., tuple[torch.Tensor, ...]]:
        return lambda *args: empty_outputs(self.program, args)

    def disassemble(self) -> list[str]:
        return []
