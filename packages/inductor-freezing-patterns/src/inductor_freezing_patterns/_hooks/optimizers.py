"""Tells the frozen graphs of each optimizer's step.

CUDA's kernels for lists of tensors write through read-only pointers, which leave a storage's mark,
and the fused optimizers among them move no version counter either.
"""

from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from .. import _compat
from .._weights.watch import WATCHES
from .._weights.weight import note_writes


class _StepHook:
    def __init__(self) -> None:
        self._handle: RemovableHandle | None = None

    def install(self) -> None:
        if self._handle is None:
            self._handle = register_optimizer_step_post_hook(_compat.untraced(_stepped))

    def remove_if_unused(self) -> None:
        if self._handle is not None and not WATCHES:
            self._handle.remove()
            self._handle = None


def _stepped(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    for group in optimizer.param_groups if WATCHES else ():
        note_writes(group["params"])


STEP_HOOK = _StepHook()
