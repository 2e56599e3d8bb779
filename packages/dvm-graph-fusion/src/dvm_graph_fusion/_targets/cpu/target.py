import functools
from collections.abc import Callable
from typing import Any

import torch

from ... import _compat
from ..._compiler.plan import Plan
from ..._ir.dtypes import FLOAT32, INT64
from ..._ir.program import Output, Program, Value
from ..._ir.sizes import argument, contiguous_strides
from ..launching import MachineRunner, NativeStack
from ..target import EagerKernels, Runner, Target
from . import onednn
from .builds import cpu_builds
from .products import Multiplier
from .tiling import tile_for_cpu


class CpuTarget(Target):
    eager = EagerKernels(
        rounds_numbers=True,
        buffers_log_sigmoid=True,
        varies_in_float64=True,
        is_probed=True,
        clamp_keeps_zeros=True,
        pools_integers=True,
        vectorises_channels=True,
    )
    has_plain_strides = batches_calls = dequantizes_in_loads = adds_rows_in_place = True
    # MKL does not use its best kernels on AMD's processors.
    row_sum_dtypes = (torch.float32,) if "AMD" in torch.cpu.get_capabilities()["cpu_name"] else ()

    def check_available(self) -> None:
        pass

    def multiplies_faster(self, dtype: torch.dtype, sizes: tuple[int, int, int, int]) -> bool:
        return onednn.is_worth_a_call(dtype, sizes, threads=1)

    def runner(self, program: Program) -> Runner:
        return CpuRunner(program)


class CpuRunner(MachineRunner):
    def __init__(self, program: Program) -> None:
        super().__init__(program, tile_for_cpu)

    def device_arguments(self) -> tuple[Any, ...]:
        specialize = cpu_builds().request if self.program.specialize else None
        return _compat.direct_allocator("cpu"), None, 0, specialize

    def multiplier(self) -> Callable[..., torch.Tensor]:
        if not onednn.IS_FASTER:
            return super().multiplier()
        return Multiplier(functools.partial(_contiguous_copy, self.program.specialize))

    def native_stacks(self, plan: Plan) -> list[NativeStack]:
        return [[(launch.bytecode, 0) for launch in plan.launches]]


def _contiguous_copy(specialize: bool, matrix: torch.Tensor) -> torch.Tensor:
    """PyTorch would transpose on one thread, and without vectors."""
    return _copier(specialize)(*matrix.shape, matrix)[0]


@functools.cache
def _copier(specialize: bool) -> Callable[..., tuple[torch.Tensor, ...]]:
    shape = (argument(0), argument(1))
    symbols = [Value("symbol", (), (), INT64, (position,)) for position in range(2)]
    values = (*symbols, Value("tensor", (), shape, FLOAT32, (2,)))
    outputs = (Output(2, contiguous_strides(shape)),)
    return CpuRunner(Program("cpu", values, outputs, specialize=specialize)).callable()
