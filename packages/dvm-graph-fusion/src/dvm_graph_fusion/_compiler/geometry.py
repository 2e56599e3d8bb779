"""A kernel's loop nest for real shapes: axes ordered and merged, and the lane axis chosen."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .bytecode import Mode

# A lane axis shorter than this leaves most of a vector idle.
SHORT_AXIS = 8


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """One for each operand, in elements."""


class Geometry(NamedTuple):
    mode: Mode
    lane: Axis
    rows: list[Axis]
    """The other kept axes, innermost first."""
    loops: list[Axis]
    """The other reduced axes, innermost first."""
    transposed: bool
    """Whether some operand is contiguous along ``rows[0]`` and not along the lanes."""

    @property
    def kept_rows(self) -> int:
        return math.prod([axis.size for axis in self.rows])

    @property
    def reduced_rows(self) -> int:
        return math.prod([axis.size for axis in self.loops])

    @property
    def results(self) -> int:
        return self.kept_rows * (1 if self.mode == Mode.ROW else self.lane.size)

    @property
    def points(self) -> int:
        return self.lane.size * self.kept_rows * self.reduced_rows


def arrange(
    axes: Sequence[Axis], reduced: frozenset[int], operands: int, single_pass: bool
) -> Geometry:
    kept = _merged([axis for n, axis in enumerate(axes) if n not in reduced])
    folded = _merged([axes[n] for n in reduced])
    unit = Axis(1, (0,) * operands)
    candidates = kept + folded if single_pass else folded
    lane = max(candidates, key=_merit, default=unit)
    if not reduced:
        mode = Mode.ELEMENTWISE
    else:
        mode = Mode.COLUMN if any(axis is lane for axis in kept) else Mode.ROW
    rows = [axis for axis in kept if axis is not lane]
    loops = [axis for axis in folded if axis is not lane]

    strided = [operand for operand, stride in enumerate(lane.strides) if abs(stride) > 1]
    across = [axis for axis in rows if any(abs(axis.strides[operand]) == 1 for operand in strided)]
    if across:
        rows.remove(across[0])
        rows.insert(0, across[0])
    return Geometry(mode, lane, rows or [unit], loops, bool(across))


def _merit(axis: Axis) -> tuple[bool, int, bool, int]:
    """Lanes want a long axis that no operand strides through and many are contiguous along."""
    contiguous = axis.strides.count(1)
    strided = len(axis.strides) - contiguous - axis.strides.count(0)
    # Ties go to the first operand, a store: scattered writes cost more than scattered reads.
    stores_in_order = axis.strides[0] == 1
    return axis.size >= SHORT_AXIS, min(contiguous, 1) - strided, stores_in_order, axis.size


def _merged(axes: list[Axis]) -> list[Axis]:
    merged: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: max(map(abs, axis.strides))):
        if axis.size == 1:
            continue
        for position, inner in enumerate(merged):
            if axis.strides == tuple([stride * inner.size for stride in inner.strides]):
                merged[position] = Axis(inner.size * axis.size, inner.strides)
                break
        else:
            merged.append(axis)
    return merged
