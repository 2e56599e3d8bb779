"""All that the layers above know of a device."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from .._ir.dtypes import DType
from .._ir.errors import DeclinedError
from .._ir.program import Program, Value
from .._ir.sizes import Shape


class Runner(Protocol):
    """Runs one program on one device."""

    last_arguments: list[Any] | None
    """The ``example_of`` the last call with new shapes."""

    def callable(self) -> Callable[..., tuple[torch.Tensor, ...]]: ...

    def disassemble(self) -> list[str]: ...


class Candidate(NamedTuple):
    """One op, lowered alone, that a target is asked to accept."""

    values: Sequence[Value]
    product_strides: Mapping[int, Shape]
    """Of the values that are operands of a matrix product."""
    result_dtypes: Sequence[DType]


@dataclass(frozen=True)
class EagerKernels:
    """Where PyTorch's own kernels differ between devices. The rules follow them."""

    takes_abs_of_bool: bool = False
    distributes_softmax_backward: bool = False
    """It is ``dy y - y sum`` and not ``(dy - sum) y``, which differ where there is an infinity."""
    widens_softmax: bool = False
    """It goes from float16 to float32 in one op."""
    rounds_numbers: bool = False
    """Arithmetic with a 16-bit tensor rounds a number to its dtype, unless it scales by it."""
    varies_in_float64: bool = False
    """So ``var`` and ``std`` neither overflow nor underflow on the way."""
    is_probed: bool = False
    """They are the CPU's, which a rule can ask where torch's versions differ."""
    clamp_keeps_zeros: bool = False
    """A zero that meets a bound of zero keeps its own sign."""
    rounds_thresholds: bool = False
    """``threshold`` and ``softshrink`` round their bound to a 16-bit tensor's dtype."""
    multiplies_by_a_sixth: bool = False
    """Where ``hardsigmoid`` and ``hardswish`` would divide by six."""
    multiplies_by_reciprocals: bool = False
    """Where it would divide by a number."""
    buffers_log_sigmoid: bool = False
    """Its backward reads the exponentials that its forward has kept."""
    mixes_norms: bool = True
    """LayerNorm and GroupNorm take a 16-bit input with float32 parameters."""
    pools_integers: bool = False
    vectorises_channels: bool = False
    """Pooling and resizing use SIMD only over channels that lie side by side."""
    misplaces_empty_maxima: bool = False
    """Channels-last max pooling gives the index 0 for any window that is all minus infinity."""
    always_contracts: bool = False
    """Every build joins a multiply and an add where it can."""
    has_matmul: bool = False
    """``@`` has a kernel of its own, so it is not traced into mm or bmm."""


class Target:
    eager = EagerKernels()
    stacked_points = 0
    """Unrelated kernels of up to so many points cost less than their launches, so share one."""
    longest_held_row = 0
    """If it is not 0, each pass over a longer row reads it from memory again."""
    tensor_core_dtypes: tuple[torch.dtype, ...] = ()
    """Convolutions in these are faster channels-last."""
    has_plain_strides = False
    """Whether shape, strides and offset are all that there is to a view."""
    has_cuda_graphs = False
    aborts_on_faults = False
    """A kernel's error, such as an index out of range, ends all work on the device."""
    batches_calls = False
    """A runner's function also takes the arguments of several calls that are independent."""
    multiplies_in_kernels = False
    """Products run inside its kernels, which take only a row as a bias. Others call BLAS first."""
    sums_vector_products = False
    """Its machine multiplies a matrix by a vector faster than BLAS does."""
    row_sum_dtypes: tuple[torch.dtype, ...] = ()
    """It does so at least in these, if the matrix is contiguous along the sum."""
    dequantizes_in_loads = False
    """For a few vectors, it multiplies by a matrix of bytes faster than it could widen that."""
    adds_rows_in_place = False
    """It finds an embedding's distinct indices faster than it fills and adds a whole table."""
    attends_by_sums = False
    """It does masked attention for a few queries faster than PyTorch."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def check_available(self) -> None:
        """Raises ``DeclinedError``, which says what is missing."""
        raise DeclinedError(f"no machine for {self.device.type} tensors")

    def check(self, candidate: Candidate) -> None:
        """Raises ``DeclinedError`` for what it cannot run. The machines run every program."""

    def multiplies_faster(self, dtype: torch.dtype, sizes: tuple[int, int, int, int]) -> bool:
        """Whether a product of this batch, rows, depth and columns gains by a region of its own."""
        return False

    def prefetch(self) -> None:
        """Start any slow set-up in the background."""

    def without_waiting(self) -> contextlib.AbstractContextManager[list[Future[Any]]]:
        """For a capture in this thread. Gives the builds that it would have waited for."""
        return contextlib.nullcontext([])

    def runner(self, program: Program) -> Runner:
        raise DeclinedError(f"no machine for {self.device.type} tensors")
