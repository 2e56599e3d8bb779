"""Draws that ATen makes, by the very calls that eager makes."""

from collections.abc import Sequence

import torch

IN_PLACE_METHODS = frozenset(
    {
        "bernoulli_",
        "cauchy_",
        "exponential_",
        "geometric_",
        "log_normal_",
        "normal_",
        "random_",
        "uniform_",
    }
)


def mask_dtype(device: torch.device) -> torch.dtype:
    """Inductor's C++ reads bools with a branch for each, which a random mask keeps missing."""
    return torch.uint8 if device.type == "cpu" else torch.bool


def draw_with_aten(
    method: str,
    blank: torch.Tensor,
    reals: Sequence[float],
    integers: Sequence[int],
    first: torch.Tensor | None,
    second: torch.Tensor | None,
) -> torch.Tensor:
    """Draw into ``blank`` or a tensor like it. Its layout decides which element gets what."""
    if method == "randperm":
        return torch.randperm(len(blank), out=blank)
    if method == "normal":
        mean, std = (
            real if given is None else given
            for real, given in zip(reals, (first, second), strict=True)
        )
        return torch.normal(mean, std)  # type: ignore[arg-type]
    if method == "dropout":
        return _dropout_mask(blank, reals[0], integers[0])
    if method not in IN_PLACE_METHODS:
        raise ValueError(f"unknown way to draw: {method!r}")
    operands = (*reals, *integers) if first is None else (first,)
    return getattr(blank, method)(*operands)


def _dropout_mask(blank: torch.Tensor, p: float, storage_offset: int) -> torch.Tensor:
    if not (0 <= p <= 1 and blank.is_floating_point()):
        torch.dropout(blank.new_zeros(1), p, True)  # Raises eager's error.
    if blank.device.type == "cpu":
        return torch.empty_like(blank, dtype=mask_dtype(blank.device)).bernoulli_(1 - p)
    if storage_offset:  # The kernel that ATen picks, and so the mask, depends on the alignment.
        storage = blank.new_empty(
            blank.untyped_storage().nbytes() // blank.itemsize + storage_offset
        )
        blank = storage.as_strided(blank.shape, blank.stride(), storage_offset)
    return torch.native_dropout(blank, p, True)[1]
