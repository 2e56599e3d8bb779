"""Asks PyTorch's CPU kernels about corners in which its versions and builds differ."""

import functools
from collections.abc import Callable

import torch

from ... import _compat


def _asked_once(question: Callable[..., bool]) -> Callable[..., bool]:
    @functools.cache
    def answer(*arguments: bool) -> bool:
        with _compat.without_tensor_modes():
            return question(*arguments)

    return answer


def _floats(*values: float) -> torch.Tensor:
    """Enough of each for the vectorised loop."""
    return torch.tensor(values, dtype=torch.float32, device="cpu").repeat_interleave(64)


@_asked_once
def maximum_gives_the_first_zero() -> bool:
    return bool(torch.maximum(_floats(-0.0), _floats(0.0)).signbit().all())


@_asked_once
def negative_zero_has_an_angle() -> bool:
    return bool(_floats(-0.0).angle().all())


@_asked_once
def softshrink_rounds_its_bound() -> bool:
    rounded_up = _floats(1.2).bfloat16()
    return not torch.ops.aten.softshrink.default(rounded_up, 1.2).any()


@_asked_once
def resizing_contracts(is_generic: bool) -> bool:
    """Whether a place is worked out with one rounding. Where a power of two is crossed, it shows.

    ATen has a generic kernel for linear interpolation, and another for small results.
    """
    length, new_length = (100, 333) if is_generic else (37, 90)
    spikes = torch.eye(length, dtype=torch.float32, device="cpu")[:, None, :, None]
    weights = torch.ops.aten.upsample_bilinear2d.default(spikes, [new_length, 1], False).squeeze()
    results = torch.arange(new_length, dtype=torch.float32, device="cpu")
    points = ((results + 0.5) * (length / new_length) - 0.5).clamp(min=0)
    inside = points < length - 1
    highs = weights[points.long()[inside] + 1, results.long()[inside]]
    return not torch.equal(highs, points.frac()[inside])
