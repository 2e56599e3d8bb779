"""``Region``: a program that can be called, disassembled and written out as a test."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch

from .._ir.program import Program
from .._ir.reference import empty_outputs
from .machine import MachineRunner
from .script import script_for

MAX_REGIONS = 4096


class Runner(Protocol):
    """Runs one program on one kind of device."""

    last_arguments: list[Any] | None
    """The ``example_of`` the last call with new shapes."""

    def callable(self) -> Callable[..., tuple[torch.Tensor, ...]]: ...

    def disassemble(self) -> list[str]: ...


class Region:
    """A fused region. Its kernels are scheduled at the first call and planned for each shape."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._machine: Runner | None = None

    @property
    def name(self) -> str:
        return self._program.name

    @property
    def ops(self) -> tuple[str, ...]:
        """The ATen ops that were fused."""
        return self._program.origins

    @property
    def device(self) -> torch.device:
        return torch.device(self._program.device)

    def disassemble(self) -> str:
        """The program, then the bytecode of each kernel for the last new shapes."""
        kernels = enumerate(self._machine.disassemble() if self._machine else ())
        sections = [f"kernel {number}: {text}" for number, text in kernels]
        return "\n\n".join([f"{self.name} on {self.device}\n{self._program}", *sections])

    def write_script(self, path: str | Path) -> None:
        """Write a stand-alone script that compares this region with the reference interpreter."""
        example = self._machine.last_arguments if self._machine else None
        Path(path).write_text(script_for(self._program, example), encoding="utf-8")

    def __repr__(self) -> str:
        return f"Region({self.name}, {self.device}, {' '.join(self.ops)})"

    @functools.cached_property
    def _run(self) -> Callable[..., tuple[torch.Tensor, ...]]:
        program = self._program
        if self.device.type == "meta":
            return lambda *args: empty_outputs(program, args)
        if self.device.type == "npu":
            from .._ascend.runner import AscendRunner

            self._machine = AscendRunner(program)
        else:
            self._machine = MachineRunner(program)
        run = self._machine.callable()
        if not program.copy_strided:
            return run
        return lambda *args: run(*map(_contiguous, args))


def _contiguous(arg: Any) -> Any:
    return arg.contiguous() if isinstance(arg, torch.Tensor) else arg


@functools.lru_cache(MAX_REGIONS)
def region_for(program_json: str) -> Region:
    """Equal programs, such as those of a model's layers, share one region and its plans."""
    return Region(Program.from_json(program_json))
