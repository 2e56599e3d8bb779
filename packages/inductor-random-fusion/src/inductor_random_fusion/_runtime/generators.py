"""Reserves Philox positions from a device's default generator.

A reservation is an int64 tensor: the seed, then each reserved position. A draw finds its
position by index, so the layers of a model share kernels instead of each having a constant.
"""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable

import torch

from .. import _compat

WORDS_PER_BLOCK = 4

# The start of torch.get_rng_state(): seed, words left, seeded, next word, then the Mersenne
# Twister's words, each in 64 bits. Saved checkpoints keep torch from changing this.
_HEADER = struct.Struct("=qiiQ")
_WORDS = struct.Struct("=5Q")
_STAMP = (0x5068696C, 0x6F782034)
_cpu_lock = threading.Lock()


def as_int64(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def reserve(count: int, device: torch.device) -> torch.Tensor:
    if device.type == "cuda":
        return _reserve_on_cuda(count, device)
    seed, first = _advance_cpu_generator(count)
    return torch.tensor([seed, *range(first, first + count)], dtype=torch.int64, device=device)


@functools.cache
def _cuda_writer() -> Callable[..., None]:
    from .reservation_kernel import write_reservation  # CPU builds of torch have no Triton.

    return write_reservation


def _reserve_on_cuda(count: int, device: torch.device) -> torch.Tensor:
    reservation = torch.empty(1 + count, dtype=torch.int64, device=device)
    index = reservation.get_device()
    if index != _compat.current_cuda_device():
        with torch.cuda.device(index):
            return _reserve_on_cuda(count, device)
    generator = torch.cuda.default_generators[index]
    state = _compat.advance_cuda_generator(generator, count * WORDS_PER_BLOCK)
    _cuda_writer()(reservation, index, *map(as_int64, state))
    return reservation


def _advance_cpu_generator(count: int) -> tuple[int, int]:
    """Return the seed and the next position, and move the position on by ``count``.

    The CPU's generator has no counter, so ours is kept in its state, where saving and restoring
    find it: four of the twister's 624 words hold a stamp and the position. The words are marked
    as used up, so ATen twists them before it draws again, which also erases the stamp.
    """
    with _cpu_lock:
        state = torch.default_generator.get_state()
        raw = (ctypes.c_char * state.numel()).from_address(state.data_ptr())
        seed, left, seeded, following = _HEADER.unpack_from(raw)
        first_word, *stamp, low, high = _WORDS.unpack_from(raw, _HEADER.size)
        just_seeded = (left, following) == (1, 0) and tuple(stamp) != _STAMP
        # After a draw by ATen, the words there give a random place to go on from.
        position = 0 if just_seeded else (high << 32 | low) % 2**62
        high, low = divmod(position + count, 2**32)
        _HEADER.pack_into(raw, 0, seed, 1, seeded, 0)
        _WORDS.pack_into(raw, _HEADER.size, first_word, *_STAMP, low, high)
        torch.default_generator.set_state(state)
    return seed, position
