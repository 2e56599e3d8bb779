"""Sends ``scaled_dot_product_attention`` to the fused op that the real device would use.

For CUDA the choice is that of a Hopper GPU (H100, H200), which the tests check against a recording.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.backends import cuda as backends
from torch.nn.attention import SDPBackend

from .._compat import Key, aten, attention_rules, call_kernel
from .._ledger import LEDGER

_HALF = (torch.float16, torch.bfloat16)


class Attention(NamedTuple):
    """The arguments of ``scaled_dot_product_attention``."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    attn_mask: torch.Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def inputs(self) -> tuple[torch.Tensor, ...]:
        return self.query, self.key, self.value

    @property
    def needs_grad(self) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.inputs)

    @property
    def mask_needs_grad(self) -> bool:
        return self.attn_mask is not None and self.attn_mask.requires_grad

    @property
    def grouped(self) -> bool:
        return any(tensor.shape[1] != self.query.shape[1] for tensor in self.inputs)

    @property
    def broadcasts_one_head(self) -> bool:
        return self.key.shape[1] == 1 and not self.enable_gqa and attention_rules().one_key_head

    def batched(self) -> "Attention":
        """With a batch of one, if it has none and this torch would add it."""
        if any(tensor.dim() != 3 for tensor in self.inputs) or not attention_rules().unbatched:
            return self
        mask = self.attn_mask
        if mask is not None:
            mask = mask[(None,) * (4 - mask.dim())]
        query, key, value = (tensor.unsqueeze(0) for tensor in self.inputs)
        return self._replace(query=query, key=key, value=value, attn_mask=mask)

    @property
    def head_sizes(self) -> tuple[int, int]:
        return self.query.shape[-1], self.value.shape[-1]


def _can_fuse(call: Attention) -> bool:
    """What every fused kernel asks for."""
    query, key, value = call.inputs
    if any(t.dim() != 4 or t.numel() == 0 or t.stride(-1) != 1 for t in call.inputs):
        return False
    if not (query.shape[0] == key.shape[0] == value.shape[0] and query.shape[3] == key.shape[3]):
        return False
    if key.shape[1:3] != value.shape[1:3]:
        return False
    if not (query.dtype == key.dtype == value.dtype) or query.shape[1] % key.shape[1] != 0:
        return False
    if (mask := call.attn_mask) is not None:
        scores = (*query.shape[:3], key.shape[2])
        sizes = zip(reversed(mask.shape), reversed(scores), strict=False)
        if call.is_causal or mask.dim() not in (2, 3, 4) or any(m not in (1, s) for m, s in sizes):
            return False
        if mask.dtype not in (torch.bool, torch.float32, query.dtype):
            return False
    return call.enable_gqa or not call.grouped or call.broadcasts_one_head


def _cpu_flash_accepts(call: Attention) -> bool:
    return (
        call.query.dtype in (*_HALF, torch.float32, torch.float64)
        and call.dropout_p == 0
        and call.head_sizes[0] == call.head_sizes[1]
        and not call.mask_needs_grad
        and (call.attn_mask is None or call.attn_mask.dim() != 3)
    )


def _cudnn_accepts(call: Attention) -> bool:
    return (
        call.query.dtype in _HALF
        and all(size % 8 == 0 and size <= 256 for size in call.head_sizes)
        and call.key.shape[2] > 1
        and (call.query.shape[2] > 1 or call.dropout_p == 0)
        and not call.mask_needs_grad
        and (call.attn_mask is None or call.attn_mask.dim() != 3)
        and not torch.are_deterministic_algorithms_enabled()
    )


def _flash_accepts(call: Attention) -> bool:
    return (
        call.query.dtype in _HALF
        and call.attn_mask is None
        and call.head_sizes[0] == call.head_sizes[1] <= 256
        and not (call.is_causal and call.query.shape[2] != call.key.shape[2])
    )


def _efficient_accepts(call: Attention) -> bool:
    alignment = 16 // call.query.element_size()
    return (
        call.query.dtype in (*_HALF, torch.float32)
        and (not call.grouped or call.broadcasts_one_head or attention_rules().grouped_efficient)
        and all(size % alignment == 0 for size in call.head_sizes)
        and (call.attn_mask is None or call.attn_mask.stride(-1) == 1)
    )


def _additive_mask(call: Attention) -> torch.Tensor | None:
    mask = call.attn_mask
    if mask is None or mask.dtype != torch.bool:
        return mask
    zero = torch.zeros((), dtype=call.query.dtype, device=mask.device)
    return torch.where(mask, zero, float("-inf"))


def _run_cpu_flash(call: Attention) -> torch.Tensor:
    return aten._scaled_dot_product_flash_attention_for_cpu(
        *call.inputs, 0.0, call.is_causal, attn_mask=_additive_mask(call), scale=call.scale
    )[0]


def _run_cudnn(call: Attention) -> torch.Tensor:
    mask = _additive_mask(call)
    return aten._scaled_dot_product_cudnn_attention(
        *call.inputs, mask, call.needs_grad, call.dropout_p, call.is_causal, scale=call.scale
    )[0]


def _run_flash(call: Attention) -> torch.Tensor:
    size = call.query.shape[-1]
    padding = -size % 8
    inputs = [torch.nn.functional.pad(t, (0, padding)) if padding else t for t in call.inputs]
    scale = size**-0.5 if padding and call.scale is None else call.scale
    output = aten._scaled_dot_product_flash_attention(
        *inputs, call.dropout_p, call.is_causal, scale=scale
    )[0]
    return output[..., :size] if padding else output


def _run_efficient(call: Attention) -> torch.Tensor:
    if call.broadcasts_one_head:
        key, value = (t.expand(-1, call.query.shape[1], -1, -1) for t in (call.key, call.value))
        call = call._replace(key=key, value=value)
    if (mask := _additive_mask(call)) is not None:
        keys = mask.shape[-1]
        if any(step % 8 != 0 for step in mask.stride()[:-1]):
            mask = torch.nn.functional.pad(mask, (0, 8 - keys % 8))[..., :keys]
        mask = mask.expand(*call.query.shape[:3], call.key.shape[2])
    needs_grad = call.needs_grad or (torch.is_grad_enabled() and call.mask_needs_grad)
    return aten._scaled_dot_product_efficient_attention(
        *call.inputs, mask, needs_grad, call.dropout_p, call.is_causal, scale=call.scale
    )[0]


class Kernel(NamedTuple):
    backend: SDPBackend
    enabled: Callable[[], bool]
    accepts: Callable[[Attention], bool]
    run: Callable[[Attention], torch.Tensor]


_KERNELS = {
    "cpu": (
        Kernel(
            SDPBackend.FLASH_ATTENTION,
            backends.flash_sdp_enabled,
            _cpu_flash_accepts,
            _run_cpu_flash,
        ),
    ),
    "cuda": (
        Kernel(SDPBackend.CUDNN_ATTENTION, backends.cudnn_sdp_enabled, _cudnn_accepts, _run_cudnn),
        Kernel(SDPBackend.FLASH_ATTENTION, backends.flash_sdp_enabled, _flash_accepts, _run_flash),
        Kernel(
            SDPBackend.EFFICIENT_ATTENTION,
            backends.mem_efficient_sdp_enabled,
            _efficient_accepts,
            _run_efficient,
        ),
    ),
}


def choose_kernel(like: str, call: Attention) -> Kernel | None:
    call = call.batched()
    if not _can_fuse(call):
        return None
    return next((k for k in _KERNELS[like] if k.enabled() and k.accepts(call)), None)


def attend(like: str, *args: Any, **kwargs: Any) -> torch.Tensor:
    call = Attention(*args, **kwargs)
    if kernel := choose_kernel(like, call):
        LEDGER.applied("attention", f"ran as {kernel.backend.name.lower()}, like {like}")
        output = kernel.run(call.batched())
        return output.squeeze(0) if call.query.dim() == 3 else output
    if not backends.math_sdp_enabled():
        raise RuntimeError(f"No available kernel: no enabled {like} kernel takes this attention")
    LEDGER.declined("attention", f"not fused, since no {like} kernel takes these inputs")
    unfused = aten.scaled_dot_product_attention.default  # It also reports bad arguments.
    return call_kernel(unfused, Key.CompositeImplicitAutograd, *args, **kwargs)
