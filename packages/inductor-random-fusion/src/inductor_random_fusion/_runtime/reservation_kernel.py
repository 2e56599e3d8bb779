"""The one launch behind a reservation on CUDA."""

from typing import Any

import torch
import triton
import triton.language as tl

from .. import _compat

_BLOCK = 128
_compiled: dict[int, Any] = {}


# One binary serves every call, so nothing is compiled while a CUDA graph is captured.
@triton.jit(do_not_specialize=["address", "length", "seed", "offset", "in_graph", "captured"])
def _write(
    address: tl.int64,
    length: tl.int64,
    seed: tl.int64,
    offset: tl.int64,
    in_graph: tl.int64,
    captured: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    pointer: tl.constexpr = tl.pointer_type(tl.int64)
    # Not a branch: there Triton loads into the address's own register, after clearing it.
    indirect = captured != 0
    seed = tl.where(indirect, tl.load(seed.to(pointer), indirect), seed)
    offset = tl.where(indirect, tl.load(offset.to(pointer), indirect), offset)
    first = ((offset + in_graph).to(tl.uint64) >> 2).to(tl.int64)
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(address.to(pointer) + slot, tl.where(slot == 0, seed, first + slot - 1), slot < length)


def write_reservation(reservation: torch.Tensor, device: int, *state: int) -> None:
    """``device`` is the current one, and ``state`` is a PhiloxState in signed integers."""
    length = reservation.numel()
    grid = (-(-length // _BLOCK), 1, 1)
    arguments = reservation.data_ptr(), length, *state, _BLOCK
    if device in _compiled:  # Triton takes longer to look a kernel up than to launch it.
        _compiled[device][grid](*arguments, stream=_compat.raw_stream(device))
    else:
        _compiled[device] = _write[grid](*arguments)
