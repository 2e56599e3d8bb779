"""Makes meta take the kernels, and refuse the inputs, that the real device would."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from .. import _compat
from .._compat import Key, Op, aten
from .._compiler.graphs import separate_cache_entries
from .._dispatch.holding import Patch
from .._dispatch.interception import (
    Arguments,
    Depth,
    Keywords,
    Proceed,
    arguments_by_name,
    intercepting,
)
from .._shared.life_cycle import check_choice
from .._values.assumptions import presume_finite
from . import sharding
from .attention import attend
from .convolution_checks import check_convolution
from .dtype_checks import check_dtypes

DEVICES = ("cuda", "cpu")


def imitated_device() -> str | None:
    return _patch.options


def _layer(op: Op, args: Arguments, kwargs: Keywords, proceed: Proceed) -> Any:
    like = _patch.options or "cuda"
    check_dtypes(like, op, args, kwargs)
    if op is aten.convolution.default:
        check_convolution(like, args)
    if op is aten._grouped_mm.default and args[0].dtype in (torch.float32, torch.float16):
        return _grouped_mm(arguments_by_name(op, args, kwargs), proceed)
    return proceed(args, kwargs)


def _grouped_mm(named: Keywords, proceed: Proceed) -> torch.Tensor:
    """Before torch 2.16 the meta kernel takes only bf16, so show it bf16 rows of equal bytes."""
    left, right = named["self"], named["mat2"]
    if named.get("out_dtype") not in (None, left.dtype):
        raise RuntimeError("grouped_mm's output dtype must be that of its inputs")

    def as_bfloat16(matrix: torch.Tensor) -> torch.Tensor:
        ratio = matrix.element_size() // 2
        stride = [step if step == 1 else step * ratio for step in matrix.stride()]
        return torch.empty_strided(matrix.shape, stride, dtype=torch.bfloat16, device="meta")

    stand_ins = (as_bfloat16(left), as_bfloat16(right), named.get("offs"), named.get("bias"))
    shape = proceed(stand_ins, {}).shape
    alignment = 16 // left.element_size()
    padded = left.new_empty(*shape[:-1], shape[-1] + -shape[-1] % alignment)
    return torch.empty_strided(shape, padded.stride(), dtype=left.dtype, device="meta")


def _dropout(like: str, tensor: torch.Tensor, p: float, train: bool) -> Any:
    """CUDA keeps a one-byte mask for the backward pass, where the CPU keeps scaled noise."""
    if like == "cuda" and train and 0 < p < 1 and tensor.numel() > 0:
        return aten.native_dropout(tensor, p, train)[0]
    return NotImplemented


def _rms_norm(like: str, tensor: torch.Tensor, normalized_shape: list[int], *_: Any) -> Any:
    rows = tensor.shape[: tensor.dim() - len(normalized_shape)]
    accumulator = torch.promote_types(tensor.dtype, torch.float32)
    scales = tensor.new_empty(*rows, *[1] * len(normalized_shape), dtype=accumulator)
    return tensor.new_empty(tensor.shape), scales


def _isfinite(_: str, tensor: torch.Tensor) -> Any:
    """It is made of comparisons, which do not show that it is a health check."""
    result = _compat.call_kernel(aten.isfinite.default, Key.CompositeImplicitAutograd, tensor)
    if _compat.is_plain(result):
        presume_finite(result, True)
    return result


IMITATED_COMPOSITES: dict[Op, Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: attend,
    aten.dropout.default: _dropout,
    aten.isfinite.default: _isfinite,
}


def _instead_of_composite(op: Op, imitate: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        like = _patch.options
        if like is not None and not _compat.in_fake_kernel():
            result = imitate(like, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return _compat.call_kernel(op, Key.CompositeImplicitAutograd, *args, **kwargs)

    return _compat.never_compiled(kernel)


def _with_meta(supported_devices: Callable[[], list[str]]) -> list[str]:
    return [*supported_devices(), "meta"]


def _with_meta_like_cuda(supported_devices: Callable[[], list[str]]) -> list[str]:
    """On CUDA, optimizers update all parameters at once, with temporaries to match."""
    if not torch.compiler.is_dynamo_compiling() and _patch.options == "cuda":
        return _with_meta(supported_devices)
    return supported_devices()


def _install(patches: ExitStack) -> None:
    patches.enter_context(intercepting(Depth.DEVICE, _layer))
    composites = {
        op.name(): _instead_of_composite(op, imitate) for op, imitate in IMITATED_COMPOSITES.items()
    }
    patches.enter_context(_compat.registered("AutogradMeta", composites))
    # Inference mode skips the autograd key. The fused norm brings its own derivative.
    norm = aten._fused_rms_norm.default
    fused = {norm.name(): _instead_of_composite(norm, _rms_norm)}
    patches.enter_context(_compat.registered("Meta", composites | fused))
    patches.enter_context(_compat.FOREACH_DEVICES.wrapped(_with_meta_like_cuda))
    patches.enter_context(_compat.FUSED_OPTIMIZER_DEVICES.wrapped(_with_meta))
    sharding.install(patches)
    patches.enter_context(separate_cache_entries("device", imitated_device))


_patch: Patch[str] = Patch(_install)


@contextmanager
def behave_like_device(like: str = "cuda") -> Iterator[None]:
    """Give meta the real device's kernels, optimizers and checks, and let it be sharded."""
    check_choice("like", like, DEVICES)
    with _patch.held(like):
        yield
