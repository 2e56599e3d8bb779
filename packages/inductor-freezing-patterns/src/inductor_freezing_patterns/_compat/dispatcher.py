"""Operators, their schemas and the dispatcher."""

from typing import Any

import torch

from .._shared.patching import require
from .lookup import hook

python_dispatcher = hook("_dispatch.python", "enable_python_dispatcher")
no_tracing = hook("utils._python_dispatch", "_disable_current_modes")
no_autocast = hook("_C", "_DisableAutocast")
DispatchMode: Any = require("torch.utils._python_dispatch", "TorchDispatchMode")

_all_schemas = hook("_C", "_jit_get_all_schemas")
_has_kernel = hook("_C", "_dispatch_has_kernel")

FUNCTION_MODULES = ("torch._C._linalg", "torch._C._nn", "torch._C._special", "torch._tensor")
"""Where some of torch's public functions and methods say that they are from."""


def library_of(target: Any) -> str | None:
    """The namespace of an operator, such as "aten". Other callables have none."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return target._qualified_op_name.partition("::")[0]
    return target.namespace if isinstance(target, torch._ops.OpOverload) else None


def is_mutating(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable


def is_random(target: Any) -> bool:
    is_overload = isinstance(target, torch._ops.OpOverload)
    return is_overload and torch.Tag.nondeterministic_seeded in target.tags


def returns_tensors(target: Any) -> bool:
    results = target._schema.returns if isinstance(target, torch._ops.OpOverload) else ()
    return all("Tensor" in str(result.type) for result in results)


def writers_of_lists() -> dict[Any, list[int | str]]:
    """ATen's operators that write to lists of tensors, with those lists' positions or keywords."""
    found = {}
    for schema in _all_schemas():
        library, _, name = schema.name.partition("::")
        if library != "aten" or not schema.is_mutable:
            continue
        written = [
            argument.name if argument.kwarg_only else position
            for position, argument in enumerate(schema.arguments)
            if argument.is_write and str(argument.type) == "List[Tensor]"
        ]
        # The others belong to TorchScript, and change the list itself.
        if written and _has_kernel(f"{schema.name}.{schema.overload_name}".rstrip(".")):
            op = getattr(getattr(torch.ops.aten, name), schema.overload_name or "default")
            if torch.Tag.generated not in op.tags:  # Those write with copy_.
                found[op] = written
    return found


def device_keys(keys: Any) -> Any:
    """Those of a call's dispatch keys that come after BackendSelect."""
    return keys & torch._C._dispatch_keyset_full_after(torch.DispatchKey.BackendSelect)


def is_for_plain_tensors(keys: Any) -> bool:
    return keys.highestPriorityTypeId() in (torch.DispatchKey.CUDA, torch.DispatchKey.CPU)


def unregister(library: torch.library.Library) -> None:
    library._destroy()
