"""Finds the small kernels of a plan that can share one launch."""

from ..._compiler.launch_order import waves
from ..._compiler.plan import Launch, Plan
from .builds import FEW_ELEMENTS
from .tiling import BLOCK, SMALL_WORK

# A stack is interpreted, so it takes about as long as two specialized kernels; or as one for each
# so many instructions of its longest member.
FEWEST_STACKED, INSTRUCTIONS_FOR_A_LAUNCH = 3, 4
# Every block of a stack gets the shared memory of its largest member.
MAX_STACKED_REGISTERS = 24


def stacks(plan: Plan) -> list[list[Launch]]:
    """The launches in an order that is safe. Those of one list may run at the same time."""
    if sum(map(_is_small, plan.launches)) < FEWEST_STACKED:
        return [[launch] for launch in plan.launches]
    result = []
    for wave in waves(plan):
        small = [launch for launch in wave if _is_small(launch)]
        longest = max((len(launch.code.instructions) for launch in small), default=0)
        if len(small) >= max(FEWEST_STACKED, longest // INSTRUCTIONS_FOR_A_LAUNCH):
            result.append(small)
            wave = [launch for launch in wave if not _is_small(launch)]
        result += [[launch] for launch in wave]
    return result


def _is_small(launch: Launch) -> bool:
    tiling = launch.tiling
    return (
        tiling.style.elements == FEW_ELEMENTS
        and tiling.lanes * tiling.rows <= BLOCK
        and launch.code.registers + launch.code.narrow_registers <= MAX_STACKED_REGISTERS
        and launch.geometry.points <= SMALL_WORK
    )
