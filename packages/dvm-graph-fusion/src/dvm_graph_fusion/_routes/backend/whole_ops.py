"""Keeps ops whole that tracing would take apart into steps that are slower than their kernels.

PyTorch's Python dispatcher does so whatever decompositions a backend asks for.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ... import _compat
from ..._compat import OpOverload
from ..thread_patch import in_this_thread

_RESIZING = (
    *(f"upsample_nearest{rank}d" for rank in (1, 2, 3)),
    *(f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
)
# The backwards of the others give contiguous gradients.
_KEEPING_LAYOUT = (
    *("upsample_nearest2d", "_upsample_nearest_exact2d"),
    *("upsample_bilinear2d", "upsample_trilinear3d"),
)
_LOSSES = ("multi_margin_loss", "multilabel_margin_loss_forward")
_SHRINKS = ("hardshrink", "softshrink")


@contextlib.contextmanager
def keeping_ops_whole() -> Iterator[None]:
    aten = torch.ops.aten
    whole = {getattr(aten, name).default for name in (*_RESIZING, *_LOSSES, *_SHRINKS)}
    # ATen's own step from `vec` to `default` would fix every dynamic size.
    forwarded = {
        getattr(aten, name).vec: functools.partial(_resize, getattr(aten, name).default)
        for name in _RESIZING
    }
    # ATen's meta kernels for the backwards take no dynamic sizes.
    metas: dict[OpOverload, Callable[..., torch.Tensor]] = {}
    for name in (*_RESIZING, *_LOSSES):
        backward = getattr(aten, f"{name.removesuffix('_forward')}_backward").default
        resized = functools.partial(_resized_gradient, name in _KEEPING_LAYOUT)
        metas[backward] = _loss_gradient if name in _LOSSES else resized

    def find_kernel(original: Callable[..., Any], op: OpOverload, key: Any) -> Any:
        """A key stands for ATen's own kernel. Only the original's answers are cached."""
        if (op in whole or op in forwarded) and key.name.startswith("Autograd"):
            return forwarded.get(op, _compat.AUTOGRAD_KEY)
        return metas[op] if op in metas and key.name == "Meta" else original(op, key)

    def decompose(
        original: Callable[..., Any], op: OpOverload, /, *args: Any, **kwargs: Any
    ) -> Any:
        if op in forwarded:
            return forwarded[op](*args, **kwargs)
        return NotImplemented if op in whole else original(op, *args, **kwargs)

    with (
        in_this_thread(OpOverload, "_get_dispatch", find_kernel),
        in_this_thread(OpOverload, "decompose", decompose),
    ):
        for op in (*whole, *forwarded, *metas):
            _compat.forget_kernels(op)
        yield


def _resize(op: OpOverload, x: torch.Tensor, sizes: Sequence[Any] | None, *rest: Any) -> Any:
    *align_corners, factors = rest
    rank = int(_compat.base_name(op)[-2])
    if (sizes is None) == (factors is None) or len(sizes or factors) != rank:
        raise RuntimeError(f"{op} takes either {rank} sizes or {rank} scale factors")
    factors = [float(factor) for factor in factors or ()]
    if sizes is None:
        sizes = [
            size * int(factor) if factor.is_integer() else torch.sym_int(size * factor)
            for size, factor in zip(x.shape[2:], factors, strict=False)
        ]
    resized = op(x, sizes, *align_corners, *factors)
    # For few channels on CUDA, tracing may predict another layout than the kernel gives.
    return resized.contiguous(memory_format=_compat.suggested_layout(x))


def _resized_gradient(
    keeps_layout: bool, grad: torch.Tensor, size: Any, shape: Any, *rest: Any
) -> torch.Tensor:
    layout = _compat.suggested_layout(grad) if keeps_layout else torch.contiguous_format
    return torch.empty(shape, dtype=grad.dtype, device=grad.device, memory_format=layout)


def _loss_gradient(grad: torch.Tensor, scores: torch.Tensor, *rest: Any) -> torch.Tensor:
    return scores.new_empty(scores.shape)
