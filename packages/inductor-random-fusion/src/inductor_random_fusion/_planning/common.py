"""What both streams need in order to plan a draw."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .. import _compat
from .._compat import guard_or_false
from .._draws.recipe import Int, Recipe
from .requests import Request

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_FUSED_METHODS = ("uniform_", "normal_", "normal", "random_", "bernoulli_", "dropout")


class Declined(Exception):
    """The draw goes to ATen; the message says why."""


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    positions: Int
    """How far the draw moves the generator."""
    in_memory_order: bool = False
    """Whether elements are numbered as they lie in memory, rather than row by row."""


def memory_order(stride: Sequence[Int]) -> list[int]:
    """The dimensions, from the outermost in memory to the innermost."""

    def compare(first: int, second: int) -> int:
        return -1 if guard_or_false(stride[first] > stride[second]) else 0

    return sorted(range(len(stride)), key=functools.cmp_to_key(compare))


def check_fusible(request: Request) -> None:
    """Decline what neither stream fuses. ATen then gives bad input eager's own error."""
    if _compat.inductor_config.fallback_random:
        raise Declined("fallback_random is set")
    if request.method not in _FUSED_METHODS:
        raise Declined("this distribution has no fused form")
    if request.device.type not in ("cpu", "cuda"):
        raise Declined(f"there is no fused form for {request.device.type}")
    if request.device.type == "cuda" and torch.version.hip:
        raise Declined("there is no fused form for ROCm")
    if request.pin_memory:
        raise Declined("the result is pinned")
    discrete = request.method in ("random_", "bernoulli_")
    if request.dtype not in ((*_FLOATS, *_INTEGERS, torch.bool) if discrete else _FLOATS):
        raise Declined(f"there is no fused form for {request.dtype}")
    if request.method != "dropout" and request.overlaps:
        raise Declined("the elements share memory")
    if not _in_range(request):
        raise Declined("a parameter is out of range, or not known to be in range")


def _in_range(request: Request) -> bool:
    if request.method == "random_":
        (low, high), (least, greatest) = request.integers, _exact_integers(request.dtype)
        return all(map(guard_or_false, (least <= low, low < high, high - 1 <= greatest)))
    if request.method in ("bernoulli_", "dropout"):
        return all(0 <= p <= 1 for p in request.reals)
    largest = torch.finfo(request.dtype).max
    first, second = request.reals
    if request.method == "uniform_":
        return -largest <= first <= second <= largest and second - first <= largest
    return abs(first) <= largest and 0 <= second <= largest


def _exact_integers(dtype: torch.dtype) -> tuple[int, int]:
    if dtype == torch.bool:
        return 0, 1
    if dtype in _INTEGERS:
        # The excluded upper bound must fit an int64 too.
        return torch.iinfo(dtype).min, min(torch.iinfo(dtype).max, 2**63 - 2)
    limit = 2 ** (1 - round(math.log2(torch.finfo(dtype).eps)))
    return -limit, limit
