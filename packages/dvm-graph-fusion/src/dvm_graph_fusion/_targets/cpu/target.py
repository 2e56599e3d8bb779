from typing import Any

import torch

from ... import _compat
from ..._compiler.plan import Plan
from ..._ir.program import Program
from ..machine import MachineRunner, NativeStack
from ..target import EagerKernels, Runner, Target
from .builds import cpu_builds
from .tiling import tile_for_cpu


class CpuTarget(Target):
    eager = EagerKernels(
        rounds_numbers=True,
        buffers_log_sigmoid=True,
        varies_in_float64=True,
        clamp_keeps_zeros=True,
        pools_integers=True,
        vectorises_channels=True,
    )
    has_plain_strides = batches_calls = dequantizes_in_loads = True
    # MKL does not use its best kernels on AMD's processors.
    row_sum_dtypes = (torch.float32,) if "AMD" in torch.cpu.get_capabilities()["cpu_name"] else ()

    def check_available(self) -> None:
        pass

    def runner(self, program: Program) -> Runner:
        return CpuRunner(program)


class CpuRunner(MachineRunner):
    def __init__(self, program: Program) -> None:
        super().__init__(program, tile_for_cpu)

    def device_arguments(self) -> tuple[Any, ...]:
        specialize = cpu_builds().request if self.program.specialize else None
        return _compat.direct_allocator("cpu"), None, 0, specialize

    def native_stacks(self, plan: Plan) -> list[NativeStack]:
        return [[(launch.bytecode, 0) for launch in plan.launches]]
