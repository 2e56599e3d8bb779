"""Finds the small CUDA kernels of a plan that can share one launch."""

from collections import defaultdict

from .plan import Launch, Plan
from .tiling import CUDA_BLOCK, CUDA_ELEMENTS, CUDA_SMALL_WORK

FEWEST_STACKED = 3
"""A stack is interpreted, so it takes about as long as two specialized kernels."""
MAX_STACKED_REGISTERS = 24


def stacks(plan: Plan) -> list[list[Launch]]:
    """The launches in an order that is safe. Those of one list may run at the same time."""
    if sum(map(_is_small, plan.launches)) < FEWEST_STACKED:
        return [[launch] for launch in plan.launches]
    result = []
    for wave in _waves(plan):
        small = [launch for launch in wave if _is_small(launch)]
        is_stacked = len(small) >= FEWEST_STACKED
        result += [small] * is_stacked
        result += [[launch] for launch in wave if not (is_stacked and _is_small(launch))]
    return result


def _is_small(launch: Launch) -> bool:
    tiling = launch.tiling
    return (
        tiling.style.elements == CUDA_ELEMENTS[-1]
        and tiling.lanes * tiling.rows <= CUDA_BLOCK
        and launch.code.registers + launch.code.narrow_registers <= MAX_STACKED_REGISTERS
        and launch.geometry.points <= CUDA_SMALL_WORK
    )


def _waves(plan: Plan) -> list[list[Launch]]:
    """Each launch comes just after the last that it waits for.

    Two stores never conflict: kernels that write to one buffer write different parts of it.
    """
    donors = {allocation.buffer: allocation.donor for allocation in plan.allocations}
    written: dict[int, int] = defaultdict(int)
    read: dict[int, int] = defaultdict(int)
    waves: dict[int, list[Launch]] = defaultdict(list)
    for launch in plan.launches:
        buffers = [access.buffer for access in launch.kernel.accesses]
        stores, loads = buffers[: len(launch.kernel.stores)], buffers[len(launch.kernel.stores) :]
        overwritten = [donors[buffer] for buffer in stores if donors[buffer] >= 0]
        wave = 1 + max([0, *(written[n] for n in loads), *(read[n] for n in overwritten)])
        written.update({buffer: max(written[buffer], wave) for buffer in stores})
        read.update({buffer: max(read[buffer], wave) for buffer in loads})
        waves[wave].append(launch)
    return [waves[number] for number in sorted(waves)]
