"""Dtypes narrower than a byte, such as int4 and uint2."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from .._compat import DTYPE_TO_TYPE, ELEMENTWISE_DTYPES, dtype_abbreviations
from .._dispatch.holding import Patch

BITS: dict[torch.dtype, int] = {
    getattr(torch, f"{sign}int{bits}"): bits for sign in ("", "u") for bits in range(1, 8)
}


def packed_bytes(storage_bytes: int, dtype: torch.dtype) -> int:
    """Torch gives each sub-byte element a whole byte; a deployed model packs them."""
    return -(-storage_bytes * BITS.get(dtype, 8) // 8)


def _install_abbreviations(patches: ExitStack) -> None:
    abbreviations = dtype_abbreviations()
    for dtype, bits in BITS.items():
        if dtype not in abbreviations:
            abbreviations[dtype] = f"{'u' if 'uint' in str(dtype) else 'i'}{bits}"
            patches.callback(abbreviations.pop, dtype, None)


def _dtype_to_type(original: Callable[[torch.dtype], type], dtype: torch.dtype) -> type:
    return int if dtype in BITS else original(dtype)


def _keep_sub_byte_dtype(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Sub-byte dtypes have no promotion rules, but tensors that share one need none."""
    dtypes = {getattr(arg, "dtype", None) for arg in args if arg is not None}
    if len(dtypes) == 1 and (dtype := dtypes.pop()) in BITS:
        return dtype, dtype
    return original(*args, **kwargs)


def _install_types(patches: ExitStack) -> None:
    patches.enter_context(DTYPE_TO_TYPE.wrapped(_dtype_to_type))
    patches.enter_context(ELEMENTWISE_DTYPES.wrapped(_keep_sub_byte_dtype))


_abbreviations: Patch[None] = Patch(_install_abbreviations)
_types: Patch[None] = Patch(_install_types)


@contextmanager
def patch_dtype_abbrs() -> Iterator[None]:
    """Let graphs that hold sub-byte tensors be printed, as ``i4``, ``u2`` and so on."""
    with _abbreviations.held(None):
        yield


@contextmanager
def patch_dtype_to_type() -> Iterator[None]:
    """Let sub-byte tensors be concatenated and traced."""
    with _types.held(None):
        yield
