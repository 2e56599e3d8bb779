"""A log of when each storage was allocated and freed."""

import itertools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from .._compiler.sub_byte import packed_bytes

KINDS = ("weights", "activations", "gradients", "optimizer")


@dataclass(frozen=True)
class Memory:
    """Bytes at one moment. Inputs, caches and temporaries count as activations."""

    weights: int = 0
    activations: int = 0
    gradients: int = 0
    optimizer: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.activations + self.gradients + self.optimizer


@dataclass(slots=True)
class Block:
    """One allocation, alive during the ops numbered from ``start`` up to but not ``end``."""

    size: int
    device: str
    module: str
    start: int
    end: int | None = None
    kind: str = "activations"

    def is_alive(self, moment: int) -> bool:
        return self.start <= moment and (self.end is None or moment < self.end)


def total_by_kind(blocks: Iterable[Block]) -> Memory:
    sizes = dict.fromkeys(KINDS, 0)
    for block in blocks:
        sizes[block.kind] += block.size
    return Memory(**sizes)


class MemoryLog:
    """Keeps history, since we learn only later that a block is a gradient, or was an input."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.now = 0
        self._live: dict[int, tuple[Block, object]] = {}

    def block_of(self, tensor: torch.Tensor, module: str, is_new: bool = False) -> Block:
        """The tensor's block. Unless it is new, one not seen before was there from the start."""
        storage = tensor.untyped_storage()
        key = id(storage)
        size = packed_bytes(storage.nbytes(), tensor.dtype)
        if key in self._live:
            block = self._live[key][0]
            if is_new and size > block.size and tensor.dtype.itemsize > 1:  # Resized.
                block.size = size
            return block
        block = Block(size, tensor.device.type, module, self.now if is_new else 0)
        self.blocks.append(block)
        self._live[key] = block, weakref.ref(storage, lambda _: self._free(key))
        return block

    def add_scratch(self, size: int, device: str, module: str) -> None:
        """Memory that the present op holds only while it runs."""
        self.blocks.append(Block(size, device, module, self.now, self.now + 1))

    def _free(self, key: int) -> None:
        if entry := self._live.pop(key, None):
            entry[0].end = self.now + 1

    def stop(self) -> None:
        self._live.clear()

    def timeline(self, blocks: Iterable[Block]) -> list[Memory]:
        """The memory before the first op, and then during each one."""
        changes = {kind: [0] * (self.now + 2) for kind in KINDS}
        for block in blocks:
            changes[block.kind][block.start] += block.size
            changes[block.kind][-1 if block.end is None else block.end] -= block.size
        columns = [itertools.accumulate(changes[kind][:-1]) for kind in KINDS]
        return list(itertools.starmap(Memory, zip(*columns, strict=True)))
