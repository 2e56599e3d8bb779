"""Which products go to oneDNN, and not to PyTorch's default, which is MKL.

Each call decides for itself, so a cached graph is right on any machine and under any settings.
"""

import os

import torch
from torch import Tensor

from ... import _compat
from ..._ledger import LEDGER

# MKL uses AVX-512 only on Intel's processors. With AVX2 alone, oneDNN is no faster.
IS_FASTER = (
    "AMD" in torch.cpu.get_capabilities()["cpu_name"]
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and torch.backends.mkl.is_available()
    and _compat.has_onednn_linear()
)
# With these oneDNN may round to 16 bits, or MKL is asked for the same bits on every processor.
_VARIABLES = ("ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE", "MKL_CBWR")
SET_VARIABLES = [name for name in _VARIABLES if name in os.environ]

LEAST_WORK = 1 << 22
"""The multiplications that pay for a call of oneDNN, for each two threads."""
BLOCK = 1024
"""The most terms that are added one by one."""
SUMS_IN_BLOCKS = _compat.onednn_sums_in_blocks()
PART_COST = 4
"""A matrix of a batch, or a piece of a long sum, needs this many times as much work."""
LEAST_ROWS, LEAST_COLUMNS = 4, 8
LEAST_USES_OF_A_COPY = 64
LEAST_ROWS_FOR_ROW_MAJOR = 16

# oneDNN keeps half a MiB of code for each of its last 1,024 shapes, and takes 1 ms to write it.
MAX_SHAPES = 256
WORK_FOR_ANY_SHAPE = 1 << 30
_shapes: set[tuple[int, int, int, bool]] = set()

REPORTED_AS = "products by oneDNN"


def _least_work(threads: int) -> int:
    return LEAST_WORK * max(1, threads // 2)


def is_summed_in_pieces(right: Tensor) -> bool:
    """The pieces of a row-major operand need no copies, and are faster than the whole."""
    return right.shape[-2] > BLOCK and (right.stride(-1) == 1 or not SUMS_IN_BLOCKS)


def is_worth_a_call(dtype: torch.dtype, sizes: tuple[int, int, int, int], threads: int) -> bool:
    batch, rows, depth, columns = sizes
    least = _least_work(threads) * (PART_COST if batch > 1 else 1)
    is_thin = batch == 0 or rows < LEAST_ROWS or depth < 2 or columns < LEAST_COLUMNS
    return not is_thin and rows * depth * columns >= least and dtype is torch.float32 and IS_FASTER


def takes(left: Tensor, right: Tensor, bias: Tensor | None) -> bool:
    """Also tells ``report()``, unless the product is small."""
    if not IS_FASTER or left.dim() != right.dim() or left.dim() > 3:
        return False
    *batch, rows, depth = left.shape
    sizes = (batch[0] if batch else 1, rows, depth, right.shape[-1])
    if not is_worth_a_call(left.dtype, sizes, torch.get_num_threads()):
        return False
    reason = _setting_against() or _operand_against(left, right, bias) or _cost(left, right)
    if reason is None and not _has_room_for((*sizes[1:], right.stride(-1) == 1)):
        reason = f"over {MAX_SHAPES} shapes, for each of which it would keep code"
    if reason is None:
        LEDGER.applied(REPORTED_AS, "cpu: float32, counted at each call")
    else:
        LEDGER.declined(REPORTED_AS, reason)
    return reason is None


def _setting_against() -> str | None:
    if not torch.backends.mkldnn.enabled:
        return "torch.backends.mkldnn.enabled is False"
    if _compat.cpu_matmul_precision() == "bf16":  # Eager then calls oneDNN itself.
        return "the precision of float32 products is lowered"
    return f"{SET_VARIABLES[0]} is set" if SET_VARIABLES else None


def _operand_against(left: Tensor, right: Tensor, bias: Tensor | None) -> str | None:
    if not all(_compat.is_ordinary(x) for x in (left, right, bias) if x is not None):
        return "a tensor subclass, or a lazily negated tensor"
    is_expected = right.shape[:-1] == (*left.shape[:-2], left.shape[-1])
    if not is_expected or right.dtype is not left.dtype or not (left.is_cpu and right.is_cpu):
        return "operands that do not match"
    if bias is not None and (bias.shape != right.shape[-1:] or bias.dtype is not left.dtype):
        return "a bias that is not a row"
    return None


def _cost(left: Tensor, right: Tensor) -> str | None:
    """What would make it slower than MKL."""
    rows, (depth, columns) = left.shape[-2], right.shape[-2:]
    strides = right.stride()[-2:]
    if strides not in ((columns, 1), (1, depth)):  # Its kernel for those is 500 times slower.
        return "a right operand that is not dense"
    if strides[1] == 1 and rows < LEAST_ROWS_FOR_ROW_MAJOR:
        return "few rows, and a row-major right operand"
    in_pieces = is_summed_in_pieces(right)
    if in_pieces and rows * BLOCK * columns < PART_COST * _least_work(torch.get_num_threads()):
        return "a long sum with few results"
    if columns < LEAST_USES_OF_A_COPY and (in_pieces or left.stride()[-2:] != (depth, 1)):
        return "few columns, and a left operand that would be copied"
    if rows < LEAST_USES_OF_A_COPY and in_pieces and strides[1] != 1:
        return "few rows, and a right operand whose pieces would be copied"
    return None


def _has_room_for(shape: tuple[int, int, int, bool]) -> bool:
    """The first shapes keep their places, so that like calls always give the same bits."""
    if shape[0] * shape[1] * shape[2] >= WORK_FOR_ANY_SHAPE:
        return True
    if len(_shapes) < MAX_SHAPES:
        _shapes.add(shape)
    return shape in _shapes
