"""Block shapes for the CUDA machines, by formula."""

import math
from dataclasses import dataclass

from ..._compiler.assemble import PLANE_BYTES, AccumulatorAssembler, Style
from ..._compiler.bytecode import Mode
from ..._compiler.tiling import Tiling, Workload, ceil_div, even_pieces, round_up
from .builds import FEW_ELEMENTS, MANY_ELEMENTS

WARP = 32
# Threads of an ordinary block. Several such blocks share a processor, and hide each other's loads.
BLOCK = 128
# Threads of a block that has a processor almost to itself.
TALL_BLOCK = 512
# CUDA's limit.
LARGEST_BLOCK = 1024
# A kernel of up to so many points is bound by latency, so wants many threads with little to do.
SMALL_WORK = 1 << 18
# Up to here, tall blocks sum columns sooner than a second kernel could start.
SMALL_COLUMNS = 5 * SMALL_WORK
# A loop of so few steps costs less than a second kernel to join its parts.
FEW_STEPS = 4
# A matrix with both sides this long fills the GPU with a warp for each row.
LARGE_PRODUCT = 2048
# A split reduction aims for this many blocks, which keep memory busy.
BLOCKS_PER_PROCESSOR = 8
# Code this long takes too many registers for those to run at once. Twice as many end more evenly.
LONG_CODE = 24
# A block that sums rows and columns together takes so many steps, to be worth its partial results.
CROSSING_STEPS = 6
# With a transposed operand a block is this many elements wide, so that it is also tall.
TRANSPOSED_WIDTH = 64
# Half a warp reads whole lines of a row. More threads are better spent on other rows.
COLUMN_THREADS = 16
# The widest access of one thread.
VECTOR_BYTES = 16
# A thread's shared memory beyond its wide registers, as in cuda_steps.h.
SPREAD_PLANES = 2
NARROW_BYTES = WORD_BYTES = 8


@dataclass(frozen=True)
class CudaTiler:
    processors: int
    shared_bytes: int
    """The most that one block can have."""

    def __call__(self, work: Workload) -> Tiling:
        """The first choice whose registers fit in shared memory."""
        for elements in _element_choices(work):
            for may_grow in (True, False):
                tiling = self._tile(work, elements, BLOCK, may_grow)
                if self._fits(work, tiling):
                    return tiling
        return self._tile(work, FEW_ELEMENTS, WARP, may_grow=False)

    def whole_rows(self, work: Workload) -> Tiling | None:
        geometry = work.geometry
        if (
            geometry.points <= SMALL_WORK
            or geometry.reduced_rows < self.processors * CROSSING_STEPS
        ):
            return None
        lanes, _ = _row_block(ceil_div(geometry.lane.size, MANY_ELEMENTS), BLOCK)
        rows = max(_power_of_two(ceil_div(BLOCK, lanes)), WARP // math.gcd(lanes, WARP))
        blocks = self.processors * max(1, TALL_BLOCK // (lanes * rows))
        splits = min(blocks, ceil_div(geometry.reduced_rows, rows * CROSSING_STEPS))
        style = Style(AccumulatorAssembler, Mode.COLUMN, True, MANY_ELEMENTS)
        tiling = Tiling(style, lanes, rows, splits, _vector(work, MANY_ELEMENTS))
        return tiling if lanes <= TALL_BLOCK and self._fits(work, tiling, blocks=1) else None

    def _fits(self, work: Workload, tiling: Tiling, blocks: int = 2) -> bool:
        """By default it leaves room for a second block, whose loads overlap this one's work."""
        code = work.code(tiling.style)
        wide_bytes = (code.registers + SPREAD_PLANES) * PLANE_BYTES
        per_thread = wide_bytes + code.narrow_registers * NARROW_BYTES
        return blocks * per_thread * tiling.lanes * tiling.rows <= self.shared_bytes

    def _tile(self, work: Workload, elements: int, block: int, may_grow: bool) -> Tiling:
        """``may_grow`` allows more threads than ``block``, to hold a whole row or column."""
        geometry = work.geometry
        mode, row_threads = geometry.mode, ceil_div(geometry.lane.size, elements)
        looped = mode != Mode.ELEMENTWISE
        if mode == Mode.ELEMENTWISE:
            widest = TRANSPOSED_WIDTH // elements if geometry.transposed else block
            lanes = even_pieces(row_threads, widest)
            rows = max(1, block // lanes)
        elif mode == Mode.COLUMN:
            lanes, rows = self._column_block(work, row_threads, block, may_grow)
        else:
            threads = min(row_threads, block)
            if may_grow:
                threads, looped = _threads_for_a_row(work, row_threads, block)
            lanes, rows = _row_block(threads, block)

        style = Style(AccumulatorAssembler, mode, looped, elements)
        segments, splits = ceil_div(row_threads, lanes), 1
        if mode == Mode.COLUMN:
            blocks, steps = segments * geometry.kept_rows, ceil_div(geometry.reduced_rows, rows)
        else:
            blocks, steps = ceil_div(geometry.kept_rows, rows), segments * geometry.reduced_rows
        if work.may_split and looped and steps > FEW_STEPS:
            wanted = self.processors * BLOCKS_PER_PROCESSOR
            if mode == Mode.ROW and len(work.code(style).instructions) >= LONG_CODE:
                wanted *= 2
            # Each part takes at least two steps.
            splits = max(1, min(wanted // blocks, steps // 2))
        return Tiling(style, lanes, rows, splits, _vector(work, elements))

    def _column_block(
        self, work: Workload, row_threads: int, block: int, may_grow: bool
    ) -> tuple[int, int]:
        geometry = work.geometry
        lanes = min(_power_of_two(row_threads), COLUMN_THREADS)
        if may_grow and (not work.may_split or geometry.points <= SMALL_COLUMNS):
            # Each step waits for memory, so few blocks are best narrow and tall.
            height = _power_of_two(ceil_div(geometry.reduced_rows, FEW_STEPS))
            per_processor = ceil_div(geometry.kept_rows * row_threads, self.processors)
            lanes = min(lanes, _power_of_two(max(2, block // height, per_processor)))
            block = max(block, min(lanes * height, TALL_BLOCK))
        return lanes, max(1, block // lanes)


def _element_choices(work: Workload) -> tuple[int, ...]:
    mode, length = work.geometry.mode, work.geometry.lane.size
    is_small = work.geometry.points <= (SMALL_COLUMNS if mode == Mode.COLUMN else SMALL_WORK)
    # Many elements would spare a long row its loop. But integers are taken one at a time.
    has_integers = work.single_pass and WORD_BYTES in work.item_sizes
    is_long_row = mode == Mode.ROW and length > FEW_ELEMENTS * LARGEST_BLOCK and not has_integers
    if (is_small and not is_long_row) or length < MANY_ELEMENTS:
        return (FEW_ELEMENTS,)
    return MANY_ELEMENTS, FEW_ELEMENTS


def _threads_for_a_row(work: Workload, row_threads: int, block: int) -> tuple[int, bool]:
    """If a block may grow; and whether they walk the row in a loop."""
    if _is_large_product(work):
        return min(_power_of_two(ceil_div(row_threads, FEW_STEPS)), 2 * block), True
    if not work.geometry.loops and row_threads <= LARGEST_BLOCK:
        return row_threads, False
    if not work.single_pass:
        # With wide blocks, few rows are under way at once, so the cache has them for the next pass.
        block = max(block, min(_power_of_two(ceil_div(row_threads, 2)), TALL_BLOCK))
    return min(row_threads, block), True


def _is_large_product(work: Workload) -> bool:
    """Of a matrix and a vector. Fewer threads, which each take a few steps, share its row's end."""
    lane, (rows, *other_rows) = work.geometry.lane, work.geometry.rows
    has_vector = (1, 0) in zip(lane.strides, rows.strides, strict=True)
    is_large = min(lane.size, rows.size) >= LARGE_PRODUCT
    return work.single_pass and has_vector and is_large and not other_rows


def _row_block(threads: int, block: int) -> tuple[int, int]:
    """Shuffles need groups of a power of two, and a block of whole warps."""
    group = WARP // 2 if threads < block else WARP
    lanes = round_up(threads, group) if threads > group else _power_of_two(threads)
    return lanes, round_up(max(1, block // lanes), WARP // math.gcd(lanes, WARP))


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _vector(work: Workload, elements: int) -> int:
    """The run of neighbouring elements that keeps a warp's accesses to large operands dense."""
    lane, outer = work.geometry.lane, [*work.geometry.rows, *work.geometry.loops]
    outer = [axis for axis in outer if axis.size > 1]
    contiguous = [operand for operand, stride in enumerate(lane.strides) if stride == 1]
    large = [n for n in contiguous if all(axis.strides[n] for axis in outer)] or contiguous
    widest = max((work.item_sizes[operand] for operand in large), default=VECTOR_BYTES)
    if large and all(work.item_sizes[operand] == WORD_BYTES for operand in large):
        return 1  # These move one at a time.
    # These are the runs that the machine has handlers for.
    choices = (8, 4) if elements >= 8 and 8 * widest <= VECTOR_BYTES else (4,)
    for vector in choices:
        if not any(axis.strides[operand] % vector for axis in outer for operand in large):
            return vector
    return 1
