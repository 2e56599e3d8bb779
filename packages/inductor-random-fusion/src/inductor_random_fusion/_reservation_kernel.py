"""The one launch behind a reservation on CUDA."""

import torch
import triton
import triton.language as tl

_BLOCK = 1024


# One binary serves every call, so nothing is compiled while a CUDA graph is captured.
@triton.jit(do_not_specialize=["length", "seed", "offset", "offset_in_graph", "captured"])
def _write(
    reservation: tl.tensor,
    length: tl.int64,
    seed: tl.int64,
    offset: tl.int64,
    offset_in_graph: tl.int64,
    captured: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    if captured != 0:
        seed = tl.load(seed.to(tl.pointer_type(tl.int64)))
        offset = tl.load(offset.to(tl.pointer_type(tl.int64)))
    first = ((offset + offset_in_graph).to(tl.uint64) >> 2).to(tl.int64)
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(reservation + slot, tl.where(slot == 0, seed, first + slot - 1), slot < length)


def write_reservation(
    reservation: torch.Tensor, seed: int, offset: int, offset_in_graph: int, captured: bool
) -> None:
    length = reservation.numel()
    grid = (-(-length // _BLOCK),)
    _write[grid](reservation, length, seed, offset, offset_in_graph, int(captured), _BLOCK)
