"""Whether a tensor that a graph writes shares memory with another of its inputs.

A compiled graph reorders reads and writes as if none does, so such a call must run eagerly.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from .. import _compat
from .._targets.extension import native

REASON = "it writes to inputs that share memory"


def overlap_check(
    example: Sequence[Any], written: Collection[int]
) -> Callable[[Sequence[Any]], bool]:
    """The check of a call's inputs, which have the types and layouts of the example's."""
    positions = [n for n, value in enumerate(example) if isinstance(value, torch.Tensor)]
    if all(_has_memory(example[n]) for n in positions):
        # One letter for each input: written, read or neither.
        uses = bytearray(b"-" * len(example))
        for position in positions:
            uses[position] = ord("w" if position in written else "r")
        overlaps, letters = native().overlaps, bytes(uses)
        return lambda inputs: overlaps(letters, inputs)

    def check_parts(inputs: Sequence[Any]) -> bool:
        parts = [(n in written, part) for n in positions for part in memory_of(inputs[n])]
        letters = b"".join(b"w" if is_written else b"r" for is_written, _ in parts)
        return native().overlaps(letters, [part for _, part in parts])

    return check_parts


def memory_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The plain tensors that it is made of."""
    if _has_memory(tensor):
        return [tensor]
    return [part for inner in _compat.inner_tensors(tensor) for part in memory_of(inner)]


def _has_memory(tensor: torch.Tensor) -> bool:
    is_strided = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)
    return is_strided and not _compat.inner_tensors(tensor)
