"""Plans draws of the portable stream, whose format is in docs/portable-stream.md."""

import math

import torch

from .. import _compat
from .._draws.formulas import rounded, working_dtype
from .._draws.recipe import Recipe, Spread
from .._runtime.aten import mask_dtype
from .common import Plan
from .requests import Request


def plan_portable(request: Request) -> Plan:
    return Plan(_recipe(request), positions=1)


def _recipe(request: Request) -> Recipe:
    method, dtype = request.method, request.dtype
    spread = Spread(per_block=2 if dtype == torch.float64 else 4)
    if method == "random_":
        return Recipe("portable_integer", dtype, Spread(per_block=2), integers=request.integers)
    if method == "uniform_":
        return Recipe("portable_uniform", dtype, spread, _bounds(dtype, *request.reals))
    if method == "normal_":
        return Recipe("portable_normal", dtype, spread, request.reals)
    if method == "normal":
        return Recipe("portable_normal", working_dtype(dtype), spread, (0.0, 1.0))
    if any(request.tensors):
        dtype = working_dtype(dtype)
        return Recipe("portable_uniform", dtype, spread, _bounds(dtype, 0.0, 1.0))
    (p,) = request.reals
    threshold = math.floor((1 - p if method == "dropout" else p) * 2**32)
    return Recipe("mask", mask_dtype(request.device), Spread(per_block=4), integers=(threshold,))


def _bounds(dtype: torch.dtype, low: float, high: float) -> tuple[float, float, float]:
    """The lower bound, the span, and the largest value below the upper bound."""
    low, high = rounded(low, dtype), rounded(high, dtype)
    with _compat.disable_current_modes():
        largest = torch.nextafter(*torch.tensor([high, low], dtype=dtype, device="cpu")).item()
    return low, rounded(high - low, working_dtype(dtype)), largest
