"""One ``Target`` for each device: is it available, what can it run, and run this program."""

import functools

import torch

from .ascend.target import AscendTarget
from .cpu.target import CpuTarget
from .cuda.target import CudaTarget
from .meta import MetaTarget
from .target import Runner, Target

__all__ = ["TARGETS", "Runner", "Target", "target_for"]

TARGETS: dict[str, type[Target]] = {
    "cpu": CpuTarget,
    "cuda": CudaTarget,
    "npu": AscendTarget,
    "meta": MetaTarget,
}


@functools.cache
def target_for(device: torch.device) -> Target:
    """Any other device gets a target that is never available."""
    return TARGETS.get(device.type, Target)(device)
