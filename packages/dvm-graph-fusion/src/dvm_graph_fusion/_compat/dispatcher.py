"""Ops, the dispatcher, and the modes that watch it."""

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only

from .._shared.patching import require

AUTOGRAD_KEY = torch._C.DispatchKey.Autograd
without_torch_functions = torch._C.DisableTorchFunction
without_subclass_functions = torch._C.DisableTorchFunctionSubclass

base_name = operator.attrgetter("_opname")
"""As ``add`` for ``aten.add.Tensor``."""
overload_name = operator.attrgetter("_overloadname")
schema_of = operator.attrgetter("_schema")


def forget_kernels(op: Any) -> None:
    op._dispatch_cache.clear()


def without_tensor_modes() -> contextlib.AbstractContextManager[Any]:
    return require("torch.utils._python_dispatch", "_disable_current_modes")()


def is_composite(op: Any) -> bool:
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def is_transforming() -> bool:
    """Whether something else, such as vmap or a tracer, wants to see each op."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


def what_watches_ops() -> str | None:
    """Anything in this thread that would notice if other ops ran than eager's."""
    if is_transforming():
        return "a dispatch mode, a tracer or torch.func is on"
    if torch._C._len_torch_function_stack() and default_device_of_mode() is None:
        return "a torch function mode is on"
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
        return "hooks on saved tensors are on, as under checkpointing"
    if torch._C.is_anomaly_enabled():
        return "anomaly mode is on"
    if torch._C._dynamo.eval_frame.get_eval_frame_callback():
        return "torch.compile is on"
    if torch.cuda._initialized and torch._C._cuda_isCurrentStreamCapturing():
        return "a CUDA graph is being captured"
    return None


def default_device_of_mode() -> torch.device | None:
    """If the only function mode is that of ``torch.device`` or ``set_default_device``."""
    if torch._C._len_torch_function_stack() != 1:
        return None
    mode = FUNCTION_MODES.top()
    return mode.device if type(mode).__module__ == "torch.utils._device" else None


class ModeStack(NamedTuple):
    """Entering a mode the public way sets flags that every thread sees, and imports Dynamo."""

    push: Callable[[Any], None]
    pop: Callable[[], Any]
    size: Callable[[], int]
    at: Callable[[int], Any]

    def top(self) -> Any:
        return self.at(self.size() - 1) if self.size() else None


FUNCTION_MODES = ModeStack(
    torch._C._push_on_torch_function_stack,
    torch._C._pop_torch_function_stack,
    torch._C._len_torch_function_stack,
    torch._C._get_function_stack_at,
)


DISPATCH_MODES = ModeStack(
    torch._C._push_on_torch_dispatch_stack,
    functools.partial(torch._C._pop_torch_dispatch_stack, None),
    torch._C._len_torch_dispatch_stack,
    torch._C._get_dispatch_stack_at,
)


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it.


def run_whole(op: Any, args: Any, kwargs: Any) -> Any:
    """From a dispatch mode's handler, where a kernel's own lazy conjugates would be ignored."""
    excluding, keys = torch._C._SetExcludeDispatchKeyGuard, torch._C.DispatchKey
    with excluding(keys.Conjugate, False), excluding(keys.Negative, False):
        return op(*args, **kwargs)


def arrives_whole(op: Any, args: Any) -> bool:
    """Whether it is a composite op, which autograd's layer would have taken apart."""
    kernels = _own_kernels(op)
    if kernels is None:
        return False
    tensor = next((arg for arg in args if isinstance(arg, torch.Tensor)), None)
    return tensor is None or torch._C._dispatch_key_for_device(tensor.device.type) not in kernels


@functools.cache
def _own_kernels(op: Any) -> list[str] | None:
    """The devices on which a composite op is not; or None for any other op."""
    if not isinstance(op, OpOverload):
        return None
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    if not torch._C._dispatch_has_kernel(op.name()) or not has_kernel("CompositeImplicitAutograd"):
        return None
    return [key for key in ("CPU", "CUDA", "Meta", "PrivateUse1") if has_kernel(key)]


def run_parts(op: Any, mode: Any, args: Any, kwargs: Any) -> Any:
    """From a dispatch mode's handler: runs a composite op so that the mode sees its parts."""
    # Its parts must be tracked as views and writes, unless the op itself already is.
    is_tracked = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "ADInplaceOrView")
    with contextlib.nullcontext() if is_tracked else torch.overrides.enable_reentrant_dispatch():
        DISPATCH_MODES.push(mode)
        try:
            return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        finally:
            DISPATCH_MODES.pop()


def operation_namespaces() -> list[Any]:
    """All their functions go through ``__torch_function__``."""
    return [
        torch._C._VariableFunctions,
        *(getattr(torch._C, n) for n in ("_nn", "_fft", "_linalg", "_special", "_sparse")),
    ]


def operator_types() -> tuple[type, ...]:
    return OpOverload, torch._ops.OpOverloadPacket, type(torch._C._VariableFunctions)


def forwarding_functions() -> list[Any]:
    """Python that only takes a call on its way to an op."""
    return [type(torch._VF).__getattr__, torch._functorch.utils.unwrap_dead_wrappers]
