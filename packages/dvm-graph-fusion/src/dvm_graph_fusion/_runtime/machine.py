"""Connects a program to the native launcher, which runs it on the CPU or the CUDA machine."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .. import _compat
from .._compiler.plan import Plan, Planner, UnplannableError
from .._compiler.schedule import schedule
from .._compiler.stacking import stacks
from .._compiler.tiling import tile_for_cpu
from .._ir.program import Program
from .._ir.reference import interpret, multiply
from .._report import LEDGER
from .._shared.patching import missing_hook
from . import cuda
from .arguments import check_arguments, example_of

CPU_MACHINES = ("avx512", "avx2", "portable")

_ARGUMENT_LETTERS = {"tensor": "t", "symbol": "s", "scalar": "n"}


@functools.cache
def native() -> Any:
    """The extension, linked to this torch and set to the best CPU machine that can run."""
    try:
        from . import _native  # type: ignore[attr-defined]
    except ImportError as error:
        raise ImportError(
            "dvm-graph-fusion's extension is not built; install the package with pip"
        ) from error

    library = Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"
    with _compat.without_tensor_modes():
        probe = torch.empty(1, device="cpu")
        types = (torch.Tensor, torch.nn.Parameter)
        try:
            address = _native.link(str(library), *types, _compat.reinterpret_tensor(), probe)
        except RuntimeError as missing:
            raise missing_hook(str(missing)) from None
        if address != probe.data_ptr():
            raise missing_hook("Tensor._cdata")
    # Following torch's own choice respects ATEN_CPU_CAPABILITY.
    capability = torch.backends.cpu.get_cpu_capability().lower()
    start = CPU_MACHINES.index(capability if capability in CPU_MACHINES else "portable")
    any(_native.select_machine(name) for name in CPU_MACHINES[start:])
    return _native


class MachineRunner:
    """Plans for a launcher. It must not refer back to it: the launcher cannot be in a cycle."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.device = torch.device(program.device)
        self.schedule = schedule(program)
        self.cuda = cuda.load(self.device) if self.device.type == "cuda" else None
        self.planner = Planner(self.schedule, self.cuda.tiler if self.cuda else tile_for_cpu)
        self.last_plan: Plan | None = None
        self.last_arguments: list[Any] | None = None

    def launcher(self) -> Any:
        """Takes the program's arguments, then its matrix products."""
        kinds = "".join(_ARGUMENT_LETTERS[value.op] for value in self.program.arguments)
        kinds += "t" * len(self.schedule.products)
        common = (kinds, self._make_plan, self._fall_back, _compat.allocator(self.device))
        if self.cuda is None:
            return native().Launcher(*common)
        stream = functools.partial(_compat.current_raw_stream(), self.device.index)
        specialize = self.cuda.specialize if self.program.specialize else None
        return native().Launcher(*common, stream, self.cuda.context, specialize)

    def callable(self) -> Callable[..., tuple[torch.Tensor, ...]]:
        launch, products = self.launcher(), self.schedule.products
        if not products:
            return launch

        def multiply_then_launch(*args: Any) -> tuple[torch.Tensor, ...]:
            return launch(*args, *[multiply(*[args[n] for n in taken]) for taken in products])

        return multiply_then_launch

    def disassemble(self) -> list[str]:
        return [str(launch) for launch in (self.last_plan.launches if self.last_plan else ())]

    def _fall_back(self, *args: Any) -> tuple[torch.Tensor, ...]:
        return interpret(self.program, args)

    def _make_plan(self, *args: Any) -> tuple[list[Any], list[Any], tuple[int, ...]] | None:
        """Allocations, stacks of launches and outputs; or None, for the reference interpreter."""
        check_arguments(self.program, args)
        try:
            plan = self.planner.plan(args)
        except UnplannableError as reason:
            LEDGER.declined(self.program.name, f"some shapes ran unfused: {reason}")
            return None
        self.last_plan = plan
        self.last_arguments = example_of(self.program, args)
        allocations = []
        for allocation in plan.allocations:
            buffer, shape, strides, dtype, donor = allocation
            request = None if allocation.is_donor_itself(args) else (shape, strides, dtype)
            allocations.append((buffer, donor, math.prod(shape) * dtype.itemsize, request))
        functions = self.cuda.functions if self.cuda else {1: 0}
        launches = [
            [(launch.bytecode, functions[launch.tiling.style.elements]) for launch in stack]
            for stack in (stacks(plan) if self.cuda else [plan.launches])
        ]
        return allocations, launches, self.schedule.outputs
