"""Runs a program on an NPU: in DVM kernels where the rules allow, and op by op otherwise."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from ..._ir.errors import DeclinedError
from ..._ir.program import Program
from ..._ir.reference import interpret
from ..._ir.sizes import evaluate
from ..._ledger import LEDGER
from ..arguments import check_arguments, example_of
from . import toolkit
from .emitter import Kernel, emit
from .plan import Load, Plan
from .simplify import fold_batches

MAX_KERNELS = 256


class AscendRunner:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.last_arguments: list[Any] | None = None
        self.last_kernels: list[Kernel] = []
        """Empty if the last call went op by op."""
        self._folded = fold_batches(program)
        self._device = torch.device(program.device)
        self._adds_up = any(value.op in ("sum", "matmul") for value in program.values)
        self._plan: Plan | str | None = None
        """Or why there is none."""
        self._kernels: dict[Hashable, Kernel] = {}
        self._lock = threading.Lock()

    def callable(self) -> Callable[..., tuple[torch.Tensor, ...]]:
        return self._run

    def disassemble(self) -> list[str]:
        return [kernel.launch.das() for kernel in self.last_kernels]

    def _run(self, *args: Any) -> tuple[torch.Tensor, ...]:
        check_arguments(self.program, args)
        self.last_arguments = example_of(self.program, args)
        try:
            tools = toolkit.load()
            plan = self._checked_plan(tools, args)
        except DeclinedError as reason:
            self.last_kernels = []
            LEDGER.declined(self.program.name, f"ran op by op: {reason}")
            return interpret(self._folded, args)
        with (
            self._lock,
            torch.no_grad(),
            torch.get_device_module(self._device).device(self._device),
        ):
            return self._launch(tools, plan, args)

    def _checked_plan(self, tools: toolkit.Toolkit, args: Sequence[Any]) -> Plan:
        if self._plan is None:
            try:
                self._plan = Plan(self.program.name, self._folded, tools.is_950, args)
            except DeclinedError as reason:
                self._plan = str(reason)
        if isinstance(self._plan, str):
            raise DeclinedError(self._plan)
        if any(evaluate(size, args) <= 0 for size in self._plan.dynamic_sizes):
            raise DeclinedError("an empty tensor")
        if self._adds_up and torch.are_deterministic_algorithms_enabled():
            raise DeclinedError("DVM's sums are not deterministic")
        for value, arg in zip(self.program.arguments, args, strict=True):
            if value.op == "tensor" and (arg.is_neg() or not tools.has_plain_format(arg)):
                raise DeclinedError("a tensor that is lazily negated or in an Ascend-only format")
        return self._plan

    def _launch(
        self, tools: toolkit.Toolkit, plan: Plan, args: Sequence[Any]
    ) -> tuple[torch.Tensor, ...]:
        # A dynamic kernel refuses stream capture, which fixes the sizes and numbers anyway.
        is_static = not plan.is_dynamic or tools.is_capturing()
        fixed_args, numbers = (args, self._numbers(args)) if is_static else (None, None)
        stored: dict[int, list[torch.Tensor]] = defaultdict(list)
        carried: dict[int, tuple[torch.Tensor, Load]] = {}
        kernels = []
        for number, stage in enumerate(plan.stages):
            inputs = [carried.get(one.value) or plan.tensor_for(one, args) for one in stage.inputs]
            loads = tuple(
                tensor.stride() if is_static and load == Load.STRIDED else load
                for tensor, load in inputs
            )
            if (kernel := self._kernels.get(key := (number, loads, numbers))) is None:
                kernel = self._kernels[key] = emit(tools.dvm, plan, stage, inputs, fixed_args)
                if len(self._kernels) > MAX_KERNELS:
                    del self._kernels[next(iter(self._kernels))]
            kernels.append(kernel)
            results = kernel.launch(
                *(t for t, _ in inputs), *(read(args) for read in kernel.numbers)
            )
            # Another thread now makes the bytecode, through bare pointers to the kernel and to
            # its tensors' sizes. Calling the kernel again before it has finished can crash.
            tools.drain_queue()
            tensors = [results] if isinstance(results, torch.Tensor) else results
            for position, tensor in zip(stage.stored, tensors, strict=True):
                stored[position].append(tensor)
                if position in stage.computed:
                    carried[position] = tensor, Load.CONTIGUOUS
        self.last_kernels = kernels
        return tuple(plan.result_for(n, stored[p].pop(), args) for n, p in enumerate(plan.stored))

    def _numbers(self, args: Sequence[Any]) -> tuple[str, ...]:
        """As text, which tells 0.0 from -0.0 and finds NaN equal to itself."""
        pairs = zip(self.program.arguments, args, strict=True)
        numbers = [arg for value, arg in pairs if value.op != "tensor"]
        return tuple(repr(n.item() if isinstance(n, torch.Tensor) else n) for n in numbers)
