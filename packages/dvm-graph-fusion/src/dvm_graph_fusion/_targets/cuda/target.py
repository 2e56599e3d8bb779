import contextlib
import functools
import importlib
import warnings
from concurrent.futures import Future
from typing import Any

import torch

from ... import _compat
from ..._compiler.plan import Plan
from ..._ir.errors import DeclinedError
from ..._ir.program import Program
from ..._lazy import cached_property
from ..launching import MachineRunner, NativeStack
from ..target import EagerKernels, Runner, Target
from . import builds
from .loaded import CudaMachines
from .stacking import stacks
from .tiling import LARGEST_BLOCK, SMALL_WORK

# The machine's threads wait for each other in ways that older GPUs cannot.
OLDEST_ARCHITECTURE = 70


class CudaTarget(Target):
    eager = EagerKernels(
        takes_abs_of_bool=True,
        distributes_softmax_backward=True,
        widens_softmax=True,
        rounds_thresholds=True,
        multiplies_by_a_sixth=True,
        multiplies_by_reciprocals=True,
        mixes_norms=False,
        misplaces_empty_maxima=True,
        always_contracts=True,
    )
    stacked_points = SMALL_WORK
    longest_held_row = LARGEST_BLOCK * builds.MANY_ELEMENTS
    tensor_core_dtypes = (torch.float16, torch.bfloat16)
    has_plain_strides = True
    has_cuda_graphs = aborts_on_faults = True
    sums_vector_products = attends_by_sums = True
    batches_calls = dequantizes_in_loads = True

    @property
    def machines(self) -> CudaMachines:
        """Raises ``DeclinedError`` where there can be none."""
        if isinstance(self._machines_or_reason, str):
            raise DeclinedError(self._machines_or_reason)
        return self._machines_or_reason

    def check_available(self) -> None:
        _ = self.machines

    def prefetch(self) -> None:
        """An interpreter that the package does not hold is built while Dynamo traces."""
        with contextlib.suppress(DeclinedError):
            self.check_available()

    def without_waiting(self) -> contextlib.AbstractContextManager[list[Future[Any]]]:
        if isinstance(self._machines_or_reason, str):
            return super().without_waiting()
        return self.machines.without_waiting()

    def runner(self, program: Program) -> Runner:
        return CudaRunner(program, self.machines)

    @cached_property
    def _machines_or_reason(self) -> CudaMachines | str:
        if torch.version.hip:
            return "ROCm is not supported"
        if not torch.cuda.is_available():
            return "no CUDA device is available"
        if problem := _problem_with_nvrtc():
            return problem
        major, minor = capability = torch.cuda.get_device_capability(self.device)
        choices = [n for n in builds.nvrtc_architectures() if n >= OLDEST_ARCHITECTURE]
        architecture = builds.architecture_for(capability, choices)
        if architecture is None:
            listed = ", ".join(str(n / 10) for n in choices)
            return f"compute capability {major}.{minor}; this NVRTC builds the machine for {listed}"
        return CudaMachines(self.device, capability, architecture)


@functools.cache
def _problem_with_nvrtc() -> str | None:
    """Warns too, once: the user asked for fusion, and one install would give it."""
    major = (torch.version.cuda or "13").split(".")[0]
    try:
        importlib.import_module("cuda.bindings.nvrtc")
        builds.nvrtc_architectures()
    except ImportError as error:
        problem = f"cuda-bindings cannot be imported ({error})"
        wanted = f"cuda-bindings=={major}.*"
    except (RuntimeError, OSError) as error:
        problem = f"cuda-bindings cannot load NVRTC ({error})"
        wanted = f"cuda-bindings[all]=={major}.*"
    else:
        return None
    warnings.warn(
        f"dvm-graph-fusion leaves every CUDA op to PyTorch, because {problem}. "
        f"To fuse them: pip install '{wanted}'",
        stacklevel=1,
    )
    return problem


class CudaRunner(MachineRunner):
    def __init__(self, program: Program, machines: CudaMachines) -> None:
        super().__init__(program, machines.tiler)
        self.machines = machines

    def device_arguments(self) -> tuple[Any, ...]:
        device = self.machines.device
        allocate = _compat.direct_allocator("cuda")
        if torch.cuda.device_count() > 1:  # That one knows only the current device.
            allocate = functools.partial(_allocate_on, device)
        stream = functools.partial(_compat.current_raw_stream(), device.index)
        specialize = self.machines.specialize if self.program.specialize else None
        driver = self.machines.driver
        return allocate, stream, driver.context, specialize, driver.starts_kernels_early

    def native_stacks(self, plan: Plan) -> list[NativeStack]:
        interpreter = self.machines.interpreter
        return [
            [(launch.bytecode, interpreter(launch.tiling.style.elements)) for launch in stack]
            for stack in stacks(plan)
        ]


def _allocate_on(device: torch.device, shape: Any, strides: Any, dtype: Any) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)
