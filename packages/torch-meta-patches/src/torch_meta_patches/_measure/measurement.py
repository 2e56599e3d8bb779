"""Counts the FLOPs and the memory of whatever runs in a block."""

import collections
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from .._device.imitation import imitated_device
from .._shared.reporting import format_table
from .._switch import enable
from .communication import Collective, collectives
from .memory import Block, Memory, total_by_kind
from .recorder import Record, Recorder
from .units import format_bytes, format_flops


@dataclass(frozen=True)
class ModuleCost:
    """A module's FLOPs, and what it holds at the moment of the peak; its children included."""

    flops: int
    at_peak: Memory


class Measurement:
    """What ``measure`` found. It can be read inside the block as well as after it."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._timeline: list[Memory] = []

    def include(self, *holders: object) -> None:
        """Count optimizers, modules, tensors or caches that are alive, even if no op uses them."""
        if self._record.recorder is None:
            raise RuntimeError("call include() inside the block that is measured")
        for holder in holders:
            self._record.recorder.include(holder)

    @property
    def flops(self) -> int:
        return sum(self._record.flops.values())

    @property
    def peak_bytes(self) -> int:
        return self.at_peak.total

    @property
    def at_peak(self) -> Memory:
        """The peak, split into weights, activations, gradients and optimizer state."""
        return max(self.timeline, key=lambda memory: memory.total)

    @property
    def timeline(self) -> list[Memory]:
        """The memory before the first op, and then during each op."""
        if not self._timeline:
            timeline = self._record.log.timeline(self._device_blocks())
            if self._record.recorder is not None:
                return timeline
            self._timeline = timeline
        return self._timeline

    @property
    def by_module(self) -> dict[str, ModuleCost]:
        """Keyed like ``named_modules()``: "" is the whole block."""
        totals = [memory.total for memory in self.timeline]
        peak = totals.index(max(totals))
        flops: collections.Counter[str] = collections.Counter()
        blocks = collections.defaultdict(list)
        for module, count in self._record.flops.items():
            for name in _with_ancestors(module):
                flops[name] += count
        for block in self._device_blocks():
            for name in _with_ancestors(block.module) if block.is_alive(peak) else ():
                blocks[name].append(block)
        names = self._record.modules
        return {name: ModuleCost(flops[name], total_by_kind(blocks[name])) for name in names}

    @property
    def communication(self) -> list[Collective]:
        """The collectives that this rank took part in."""
        return collectives(self._record.traffic)

    def _device_blocks(self) -> list[Block]:
        """Host memory, such as inputs before they move, counts only if nothing else is in use."""
        blocks = self._record.log.blocks
        on_device = [block for block in blocks if block.device != "cpu" or block.kind == "weights"]
        return on_device if any(block.device != "cpu" for block in blocks) else blocks

    def table(self, depth: int = 1) -> str:
        """``by_module`` as text, down to the given depth."""
        rows = [
            (
                name or "(all)",
                format_flops(cost.flops),
                *map(format_bytes, vars(cost.at_peak).values()),
            )
            for name, cost in self.by_module.items()
            if not name or (name.count(".") < depth and (cost.flops or cost.at_peak.total))
        ]
        return format_table(("module", "FLOPs", *vars(Memory())), rows)

    def __repr__(self) -> str:
        summary = f"{format_flops(self.flops)}, peak {format_bytes(self.peak_bytes)}"
        return "\n".join([summary, *map(str, self.communication), self.table()])


def _with_ancestors(name: str) -> list[str]:
    return ["", *itertools.accumulate(name.split("."), "{}.{}".format)] if name else [""]


@contextmanager
def measure(model: torch.nn.Module) -> Iterator[Measurement]:
    """Count the FLOPs and peak memory of the block, the model's own tensors included.

    If the patches are off, they are enabled for the block.
    """
    with recording(model) as record:
        yield Measurement(record)


@contextmanager
def recording(model: torch.nn.Module) -> Iterator[Record]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"measure() needs a torch.nn.Module, not {type(model).__name__}")
    with ExitStack() as hooks:
        if imitated_device() is None:
            hooks.enter_context(enable())
        recorder = Recorder(model)
        recorder.install(hooks, model)
        yield recorder.record
