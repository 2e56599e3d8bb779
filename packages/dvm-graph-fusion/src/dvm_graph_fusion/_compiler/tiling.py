"""Tile sizes, by formula.

They depend on shapes and strides, never on the thread count or on addresses, so that the same
input is always summed in the same order.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .assemble import PLANE_BYTES, Code, Style
from .bytecode import Mode
from .geometry import Geometry


class Tiling(NamedTuple):
    style: Style
    lanes: int
    """Elements (CPU) or threads (CUDA) along the lane axis."""
    rows: int
    splits: int = 1
    """How many parts the reduction is cut into."""
    vector: int = 1
    """How many neighbouring elements a CUDA thread holds together."""
    grain: int = 1
    """The fewest tiles that are worth a CPU thread."""


class Workload(NamedTuple):
    geometry: Geometry
    item_sizes: Sequence[int]
    single_pass: bool
    may_split: bool
    code: Callable[[Style], Code]


Tiler = Callable[[Workload], Tiling]


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _round_up(a: int, multiple: int) -> int:
    return _ceil_div(a, multiple) * multiple


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


CPU_VECTOR = 16
CPU_TILE = 1024
CPU_LONGEST_ROW = 1 << 16
CPU_GRAIN = 1 << 16
"""Elements times instructions."""
CPU_PARTS = 64
CPU_PART_SIZE = 1 << 15
# Bounds the rounding error of a running total.
CPU_STEPS_PER_PART = 1024


def tile_for_cpu(work: Workload) -> Tiling:
    mode, lane, rows, loops, transposed = work.geometry
    whole_rows = mode == Mode.ROW and not loops
    whole_rows &= lane.size <= (2 * CPU_TILE if work.single_pass else CPU_LONGEST_ROW)
    style = Style(mode, looped=mode != Mode.ELEMENTWISE and not whole_rows)
    if whole_rows:
        lanes = lane.size
    else:
        widest = 64 if transposed and mode != Mode.COLUMN else CPU_TILE
        even = _ceil_div(lane.size, _ceil_div(lane.size, widest))
        lanes = min(lane.size, _round_up(even, CPU_VECTOR))

    # A tile's rows run along a reduced axis in column mode, and along a kept one otherwise.
    height = (loops[0].size if loops else 1) if mode == Mode.COLUMN else rows[0].size
    budget = CPU_TILE * (4 if mode == Mode.COLUMN or transposed else 2 if whole_rows else 1)
    tile_rows = max(1, min(height, budget // _round_up(lanes, CPU_VECTOR)))
    segments = _ceil_div(lane.size, lanes)
    kept, folded = math.prod(a.size for a in rows), math.prod(a.size for a in loops)
    if mode == Mode.COLUMN:
        tiles, steps = segments * kept, folded // height * _ceil_div(height, tile_rows)
    else:
        tiles = kept // height * _ceil_div(height, tile_rows)
        tiles, steps = (tiles, segments * folded) if mode == Mode.ROW else (tiles * segments, 1)

    splits = 1
    if work.may_split and style.looped:
        worthwhile = steps * lanes * tile_rows // CPU_PART_SIZE
        splits = max(1, min(CPU_PARTS // tiles, worthwhile), steps // CPU_STEPS_PER_PART)
    cost = lanes * tile_rows * (steps // splits) * len(work.code(style).instructions)
    return Tiling(style, lanes, tile_rows, splits, grain=_ceil_div(CPU_GRAIN, cost))


CUDA_ELEMENTS = (16, 4)
"""The family of machines: how many elements each one's threads hold."""
CUDA_BLOCK = 128
CUDA_TALL_BLOCK = 512
CUDA_LARGEST_BLOCK = 1024
CUDA_FEW_STEPS = 4
CUDA_SMALL_WORK = 1 << 18
CUDA_BLOCKS_PER_PROCESSOR = 8


@dataclass(frozen=True)
class CudaTiler:
    processors: int
    shared_bytes: int
    """The most that one block can have."""

    def __call__(self, work: Workload) -> Tiling:
        geometry = work.geometry
        many, few = CUDA_ELEMENTS
        is_small = geometry.points <= CUDA_SMALL_WORK and (
            geometry.mode != Mode.ROW or geometry.lane.size <= few * CUDA_LARGEST_BLOCK
        )
        for elements in (few,) if is_small or geometry.lane.size < many else CUDA_ELEMENTS:
            for large_blocks in (True, False):
                tiling = self._tile(work, elements, large_blocks)
                code = work.code(tiling.style)
                per_thread = (code.registers + 2) * PLANE_BYTES + code.narrow_registers * 8
                # Leave room for a second block, whose loads overlap this one's work.
                if 2 * per_thread * tiling.lanes * tiling.rows <= self.shared_bytes:
                    return tiling
        return self._tile(work, few, large_blocks=False, block=32)

    def _tile(
        self, work: Workload, elements: int, large_blocks: bool, block: int = CUDA_BLOCK
    ) -> Tiling:
        mode, lane, rows, loops, transposed = work.geometry
        kept, folded = math.prod(a.size for a in rows), math.prod(a.size for a in loops)
        wanted = _ceil_div(lane.size, elements)
        whole_rows = large_blocks and mode == Mode.ROW and not loops
        whole_rows &= wanted <= CUDA_LARGEST_BLOCK
        if mode == Mode.COLUMN:
            lanes = min(_power_of_two(wanted), 16)
            if large_blocks and (not work.may_split or work.geometry.points <= CUDA_SMALL_WORK):
                # Each step waits for memory, so few blocks are best narrow and tall.
                height = _power_of_two(_ceil_div(folded, CUDA_FEW_STEPS))
                narrowest = max(2, block // height, _ceil_div(kept * wanted, self.processors))
                lanes = min(lanes, _power_of_two(narrowest))
                block = max(block, min(lanes * height, CUDA_TALL_BLOCK))
        elif mode == Mode.ELEMENTWISE:
            widest = 64 // elements if transposed else block
            lanes = _ceil_div(wanted, _ceil_div(wanted, widest))
        elif whole_rows or wanted <= block:
            # Shuffles need groups of a power of two.
            group = 16 if wanted < block else 32
            lanes = _round_up(wanted, group) if wanted > group else _power_of_two(wanted)
        else:
            lanes = block
        tile_rows = max(1, block // lanes)
        if mode == Mode.ROW:
            tile_rows = _round_up(tile_rows, 32 // math.gcd(lanes, 32))

        segments = _ceil_div(wanted, lanes)
        if mode == Mode.COLUMN:
            blocks, steps = segments * kept, _ceil_div(folded, tile_rows)
        else:
            blocks, steps = _ceil_div(kept, tile_rows), segments * folded
        style = Style(mode, mode != Mode.ELEMENTWISE and not whole_rows, elements)
        splits = 1
        if work.may_split and style.looped and steps > CUDA_FEW_STEPS:
            splits = max(1, min(self.processors * CUDA_BLOCKS_PER_PROCESSOR // blocks, steps // 2))
        return Tiling(style, lanes, tile_rows, splits, _cuda_vector(work, elements))


def _cuda_vector(work: Workload, elements: int) -> int:
    """The run of neighbouring elements that keeps a warp's accesses to large operands dense."""
    lane, outer = work.geometry.lane, [*work.geometry.rows, *work.geometry.loops]
    outer = [axis for axis in outer if axis.size > 1]
    contiguous = [operand for operand, stride in enumerate(lane.strides) if stride == 1]
    large = [n for n in contiguous if all(axis.strides[n] for axis in outer)] or contiguous
    widest = max((work.item_sizes[operand] for operand in large), default=4)
    for vector in (8, 4) if widest <= 2 and elements >= 8 else (4,):
        if not any(axis.strides[operand] % vector for axis in outer for operand in large):
            return vector
    return 1
