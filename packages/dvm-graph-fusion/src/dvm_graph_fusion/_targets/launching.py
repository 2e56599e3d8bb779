"""Connects a program to the native launcher, which runs it on the CPU or the CUDA machine."""

import abc
import math
from collections.abc import Callable
from typing import Any

import torch

from .._compiler.plan import Plan, Planner, UnplannableError
from .._compiler.schedule import schedule
from .._compiler.tiling import Tiler
from .._ir.program import Program
from .._ir.reference import interpret, multiply
from .._ledger import LEDGER
from .arguments import check_arguments, example_of
from .extension import native

NativeStack = list[tuple[bytes, int]]
"""For each kernel, its bytecode and the handle of the CUDA interpreter that can run it."""

_ARGUMENT_LETTERS = {"tensor": "t", "symbol": "s", "scalar": "n"}


class MachineRunner(abc.ABC):
    """Plans for a launcher. It must not refer back to it: the launcher cannot be in a cycle."""

    def __init__(self, program: Program, tiler: Tiler) -> None:
        self.program = program
        self.schedule = schedule(program)
        self.planner = Planner(self.schedule, tiler)
        self.last_plan: Plan | None = None
        self.last_arguments: list[Any] | None = None

    @abc.abstractmethod
    def device_arguments(self) -> tuple[Any, ...]:
        """The launcher's last arguments, from its allocator on."""

    @abc.abstractmethod
    def native_stacks(self, plan: Plan) -> list[NativeStack]: ...

    def multiplier(self) -> Callable[..., torch.Tensor]:
        return multiply

    def launcher(self) -> Any:
        """Takes the program's arguments, then its matrix products."""
        kinds = "".join(_ARGUMENT_LETTERS[value.op] for value in self.program.arguments)
        kinds += "t" * len(self.schedule.products)
        return native().Launcher(kinds, self._make_plan, self._fall_back, *self.device_arguments())

    def callable(self) -> Callable[..., tuple[torch.Tensor, ...]]:
        launch, products = self.launcher(), self.schedule.products
        if not products:
            return launch
        multiply = self.multiplier()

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
        return allocations, self.native_stacks(plan), self.schedule.outputs
