"""A log of when each storage was allocated, resized and freed."""

import itertools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch

from .._compiler.sub_byte import packed_bytes
from . import stand_ins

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


@dataclass(slots=True)
class _Storage:
    """A live storage. Each size that it takes is a block of its own."""

    block: Block
    nbytes: int
    dtype: torch.dtype
    watcher: object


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
        self._live: dict[int, _Storage] = {}

    def block_of(self, tensor: torch.Tensor, module: str, is_new: bool = False) -> Block:
        """The tensor's block. Unless it is new, one not seen before was there from the start."""
        return self.follow(tensor.untyped_storage(), tensor.dtype, module, is_new)

    def follow(
        self, storage: torch.UntypedStorage, dtype: torch.dtype, module: str, is_new: bool = False
    ) -> Block:
        key, nbytes = id(storage), storage.nbytes()
        if known := self._live.get(key):
            if nbytes != known.nbytes:
                self._resize(known, nbytes)
            return known.block
        size = 0 if stand_ins.is_stand_in(storage) else packed_bytes(nbytes, dtype)
        block = Block(size, storage.device.type, module, self.now if is_new else 0)
        self.blocks.append(block)
        watcher = weakref.ref(storage, lambda _: self._free(key))
        self._live[key] = _Storage(block, nbytes, dtype, watcher)
        return block

    def _resize(self, storage: _Storage, nbytes: int) -> None:
        """The allocator copies to a new block, so for a moment it holds both."""
        old = storage.block
        storage.block = replace(old, size=packed_bytes(nbytes, storage.dtype), start=self.now)
        storage.nbytes = nbytes
        old.end = self.now + 1
        self.blocks.append(storage.block)

    def add_scratch(self, size: int, device: str, module: str) -> None:
        """Memory that the present op holds only while it runs."""
        self.blocks.append(Block(size, device, module, self.now, self.now + 1))

    def _free(self, key: int) -> None:
        if storage := self._live.pop(key, None):
            storage.block.end = self.now + 1

    def stop(self) -> None:
        self._live.clear()

    def append(self, other: "MemoryLog", first: int, last: int) -> None:
        """Continue this log with the moments ``first`` to ``last`` of another."""
        shift = self.now + 1 - first
        for block in other.blocks:
            start, end = max(block.start, first), min(block.end or last + 1, last + 1)
            if start < end:
                self.blocks.append(replace(block, start=start + shift, end=end + shift))
        self.now = last + shift

    def timeline(self, blocks: Iterable[Block]) -> list[Memory]:
        """The memory before the first op, and then during each one."""
        changes = {kind: [0] * (self.now + 2) for kind in KINDS}
        for block in blocks:
            changes[block.kind][block.start] += block.size
            changes[block.kind][-1 if block.end is None else block.end] -= block.size
        columns = [itertools.accumulate(changes[kind][:-1]) for kind in KINDS]
        return list(itertools.starmap(Memory, zip(*columns, strict=True)))
