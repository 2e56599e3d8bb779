"""The insides of ``torch.nn.Module``. Dynamo traces these, so they are plain functions."""

from collections.abc import Callable, Mapping
from typing import Any

COMPILED_CALL = "_compiled_call_impl"
"""The attribute where ``Module.compile`` puts its call. Pickles and copies leave it out."""


def uncompiled_call(module: Any) -> Callable[..., Any]:
    return module._call_impl


def submodules(module: Any) -> Mapping[str, Any]:
    return module._modules
