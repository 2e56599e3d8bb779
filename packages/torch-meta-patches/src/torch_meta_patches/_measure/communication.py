"""Counts what one rank's collectives move."""

import collections
import functools
from dataclasses import dataclass
from typing import Any

import torch

from .._compat import Op, process_group_size, short_name
from .._dispatch.interception import Arguments, Keywords, arguments_by_name, tensors_in
from .units import format_bytes

NAMESPACES = ("c10d", "_c10d_functional", "_dtensor")
# A part of the op's name, less its underscores, and the collective that it is. The first fits.
_COLLECTIVES = {
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "alltoall": "all_to_all",
    "broadcast": "broadcast",
    "gather": "gather",
    "scatter": "scatter",
    "reduce": "reduce",
    "send": "send",
    "recv": "recv",
}

Traffic = collections.Counter[tuple[str, int, str]]
"""For each collective and number of ranks, its "calls" and its "bytes"."""


@dataclass(frozen=True)
class Collective:
    """All the calls of one collective among groups of one size."""

    name: str
    ranks: int
    calls: int
    bytes: int
    """The whole tensors: an all-gather's outputs, a reduce-scatter's inputs."""

    def __str__(self) -> str:
        size = format_bytes(self.bytes)
        return f"{self.name} among {self.ranks} ranks: {size} in {self.calls:,} calls"


@functools.cache
def _collective(op: Op) -> str | None:
    name = short_name(op).replace("_", "")
    return next((collective for part, collective in _COLLECTIVES.items() if part in name), None)


def count(traffic: Traffic, op: Op, args: Arguments, kwargs: Keywords, result: Any) -> None:
    if (name := _collective(op)) is None:
        return
    named = arguments_by_name(op, args, kwargs)
    ranks = process_group_size(named.get("process_group", named.get("group_name")))
    sides: list[list[torch.Tensor]] = [list(tensors_in(v)) for v in (*named.values(), result)]
    traffic[name, ranks, "calls"] += 1
    traffic[name, ranks, "bytes"] += max(sum(tensor.nbytes for tensor in side) for side in sides)


def collectives(traffic: Traffic) -> list[Collective]:
    return [
        Collective(name, ranks, traffic[name, ranks, "calls"], size)
        for (name, ranks, quantity), size in sorted(traffic.items())
        if quantity == "bytes"
    ]
