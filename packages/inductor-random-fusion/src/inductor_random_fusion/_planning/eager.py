"""Plans draws that repeat ATen's CUDA kernels bit for bit.

Those kernels are not an interface, and some have changed between releases. So a plan is used
only after a sample of its kind has matched ATen on the device.
"""

import bisect
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from .. import _compat
from .._compat import guard_or_false
from .._draws.formulas import rounded, working_dtype
from .._draws.recipe import Int, Recipe, Spread
from .._draws.reference import values_at
from .._runtime.generators import WORDS_PER_BLOCK
from .common import Declined, Plan, memory_order
from .requests import Request

VECTOR_BYTES = 16
_THREADS_PER_BLOCK = 256
_WIDE_RANGE = 2**28  # From here on, ATen spends two words on an integer.
_TENSOR_BERNOULLI_POSITIONS = 3


def plan_eager(request: Request) -> Plan:
    if request.device.type == "cpu":
        raise Declined("the CPU's generator is sequential; the ops that follow are fused")
    if request.method == "normal":
        raise Declined("ATen rounds each step of a normal with a tensor parameter")
    if _compat.free_unbacked_symbols((*request.size, *request.stride, *request.integers)):
        raise Declined("a size depends on data")
    plans = list(_candidates(request))
    return plans[_matching_candidate(_sample_of(request, plans[0].recipe.spread))]


def resident_threads(device: torch.device) -> int:
    """The size of ATen's largest grid. Smaller grids give each element a thread, as this does."""
    gpu = torch.cuda.get_device_properties(device)
    blocks = gpu.max_threads_per_multi_processor // _THREADS_PER_BLOCK
    return gpu.multi_processor_count * blocks * _THREADS_PER_BLOCK


def describe_gpus() -> tuple[tuple[str, int, int, int], ...]:
    """What plans assume of each GPU: its grid, and the model on which their samples matched."""
    try:
        devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        gpus = [torch.cuda.get_device_properties(device) for device in devices]
    except RuntimeError:  # CUDA cannot start, as after a fork, so nothing is planned for it.
        return ()
    return tuple(
        (gpu.name, gpu.major, gpu.minor, resident_threads(device))
        for device, gpu in zip(devices, gpus, strict=True)
    )


def _ceil_div(count: Int, divisor: int) -> Int:
    return (count + (divisor - 1)) // divisor


def _candidates(request: Request) -> Iterator[Plan]:
    if request.method == "dropout":
        yield from _dropout_candidates(request)
        return
    if any(request.tensors):
        if not _is_dense(request, order=range(len(request.size))):
            raise Declined("a tensor of probabilities fills a tensor that is not contiguous")
        recipe = Recipe("cuda_unit", torch.float32, Spread(per_block=4))
        yield Plan(recipe, 0 if request.numel == 0 else _TENSOR_BERNOULLI_POSITIONS)
        return
    extent = sum((n - 1) * step for n, step in zip(request.size, request.stride, strict=True))
    if (extent + 1) * request.dtype.itemsize >= 2**31:
        raise Declined("ATen splits a tensor of 2 GiB or more among several launches")
    recipe = _elementwise_recipe(request)
    per_block, _, threads = recipe.spread
    yield Plan(recipe, _ceil_div(request.numel, threads * per_block), in_memory_order=True)


def _elementwise_recipe(request: Request) -> Recipe:
    method, dtype = request.method, request.dtype
    if method == "random_":
        low, high = request.integers
        wide = bool(high - low >= _WIDE_RANGE)
    else:
        wide = dtype == torch.float64
    spread = Spread(per_block=2 if wide else 4, threads=resident_threads(request.device))
    if method == "random_":
        return Recipe("cuda_integer", dtype, spread, integers=request.integers)
    if method == "uniform_":
        low, high = (rounded(bound, dtype) for bound in request.reals)
        return Recipe("cuda_uniform", dtype, spread, (low, rounded(high - low, dtype), high))
    if method == "bernoulli_":
        return Recipe("cuda_unit", dtype, spread) if wide else _mask(request.reals[0], spread)
    if wide:
        raise Declined("Triton lacks the sincospi of a float64 normal")
    reals = tuple(rounded(real, torch.float32) for real in request.reals)
    return Recipe("cuda_normal", dtype, spread, reals)


@functools.lru_cache(maxsize=256)
def _words_below(limit: float) -> int:
    """How many words cuRAND turns into a float32 below ``limit``."""

    def fraction(word: int) -> float:
        return rounded((rounded(word, torch.float32) + 0.5) * 2.0**-32, torch.float32)

    return bisect.bisect_left(range(2**32), limit, key=fraction)


def _mask(p: float, spread: Spread, dtype: torch.dtype = torch.float32) -> Recipe:
    threshold = _words_below(rounded(p, working_dtype(dtype)))
    return Recipe("mask", torch.bool, spread, integers=(threshold,))


def _is_dense(request: Request, order: range | list[int]) -> bool:
    expected = 1
    for dimension in reversed(order):
        length = request.size[dimension]
        if not (
            guard_or_false(length == 1) or guard_or_false(request.stride[dimension] == expected)
        ):
            return False
        expected *= length
    return True


def _dropout_candidates(request: Request) -> Iterator[Plan]:
    (p,), (storage_offset,) = request.reals, request.integers
    dense = _is_dense(request, memory_order(request.stride))
    run = VECTOR_BYTES // request.dtype.itemsize if dense else 1
    while run > 1 and not (request.numel % run == 0 and storage_offset % run == 0):
        run //= 2
    threads = resident_threads(request.device)

    def plan(per_block: int, blocks_per_step: int) -> Plan:
        recipe = _mask(1 - p, Spread(per_block, run, threads), request.dtype)
        steps = _ceil_div(request.numel, threads * WORDS_PER_BLOCK * blocks_per_step)
        return Plan(recipe, steps * blocks_per_step, in_memory_order=run > 1)

    yield plan(per_block=4, blocks_per_step=1)
    if run == 2:  # Older kernels use half of each block.
        yield plan(per_block=2, blocks_per_step=1)
    if run == 8:  # Newer kernels reserve whole pairs of blocks.
        yield plan(per_block=4, blocks_per_step=2)


def _sample_of(request: Request, spread: Spread) -> Request:
    """A request that takes the same kernel through several steps, with telling parameters."""
    count = 9 * resident_threads(request.device) + spread.run
    sample = replace(request, size=(count,), stride=(1,))
    if request.method == "random_":
        high = 1000 if spread.per_block == 4 else 1000 * _WIDE_RANGE
        return replace(sample, dtype=torch.int64, integers=(0, high))
    if request.method == "dropout":
        return replace(sample, reals=(0.5,), integers=(0,))
    reals = (0.5,) if request.method == "bernoulli_" else (0.0, 1.0)
    return replace(sample, dtype=working_dtype(request.dtype), reals=reals)


def run_aten(sample: Request, seed: int, position: int) -> tuple[torch.Tensor, int]:
    """Draw from a generator of our own; return the values and the positions that it moved."""
    generator = torch.Generator(sample.device).manual_seed(seed)
    generator.set_offset(position * WORDS_PER_BLOCK)
    values = torch.full(sample.size, 0.5, device=sample.device, dtype=sample.dtype)
    if sample.method == "dropout":
        values = _compat.fused_dropout(values, 0.5, generator)[1]
    elif any(sample.tensors):
        values = torch.bernoulli(values, generator=generator)
    else:
        fill: Callable[..., object] = getattr(values, sample.method)
        fill(*sample.reals, *sample.integers, generator=generator)
    return values, generator.get_offset() // WORDS_PER_BLOCK - position


@functools.cache
def _matching_candidate(sample: Request) -> int:
    seed, position = 0x1234_5678_9ABC_DEF0, 2**32 - 1
    with _compat.disable_current_modes():
        values, positions = run_aten(sample, seed, position)
        indices = torch.linspace(0, sample.numel - 1, 500, dtype=torch.float64, device="cpu").long()
        expected = values[indices].cpu().double()
        state = torch.tensor([seed, position], device="cpu")
        for choice, plan in enumerate(_candidates(sample)):
            ours = values_at(plan.recipe, state[0], state[1], indices)
            if plan.recipe.formula == "cuda_unit":
                ours = ours < 0.5
            # The reference has no fast sine.
            tolerance = 1e-4 if sample.method == "normal_" else 0.0
            if plan.positions == positions and (ours.double() - expected).abs().max() <= tolerance:
                return choice
    raise Declined("a sample did not match ATen's kernel on this device")
