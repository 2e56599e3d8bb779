"""Autograd's engine, and the profiler."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

set_grad_enabled = torch._C._set_grad_enabled
is_profiling = torch.autograd._profiler_enabled


def saving_through(pack: Callable[[torch.Tensor], Any]) -> contextlib.AbstractContextManager[Any]:
    return torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved)


def gradients(outputs: Any, inputs: Any, tangents: Any) -> tuple[torch.Tensor | None, ...]:
    """``torch.autograd.grad``, whose checks of the tangents import sympy."""
    run = torch.autograd.Variable._execution_engine.run_backward
    return run(tuple(outputs), tuple(tangents), False, False, tuple(inputs), True, False)


def backward_keeps_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def profiler_range(name: str) -> contextlib.AbstractContextManager[Any]:
    return torch._C._profiler._RecordFunctionFast(name)
