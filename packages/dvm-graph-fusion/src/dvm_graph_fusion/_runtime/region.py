import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .. import _compat
from .._ir.program import Program
from .._ir.verify import verify
from .._lazy import cached_property
from .._targets import Runner, target_for
from .template import script_for

MAX_REGIONS = 4096


class Region:
    """A fused region. Its kernels are scheduled at the first call and planned for each shape."""

    def __init__(self, program: Program) -> None:
        verify(program)
        self._program = program
        self._name = program.name
        self._machine: Runner | None = None

    @property
    def name(self) -> str:
        return self._name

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

    @cached_property
    def _run(self) -> Callable[..., tuple[torch.Tensor, ...]]:
        self._machine = target_for(self.device).runner(self._program)
        run = self._machine.callable()
        if not self._program.copy_strided:
            return run
        return lambda *args: run(*map(_contiguous, args))

    def _run_by_name(self, *args: Any) -> tuple[torch.Tensor, ...]:
        """For when a profiler is on."""
        with _compat.profiler_range(self.name):
            return self._run(*args)


def _contiguous(arg: Any) -> Any:
    return arg.contiguous() if isinstance(arg, torch.Tensor) else arg


@functools.lru_cache(MAX_REGIONS)
def region_for(program_json: str) -> Region:
    """Equal programs, such as those of a model's layers, share one region and its plans."""
    return Region(Program.from_json(program_json))
