"""Tile sizes for the CPU machine, by formula."""

from ..._compiler.assemble import Style, ThreeAddressAssembler
from ..._compiler.bytecode import Mode
from ..._compiler.tiling import Tiling, Workload, ceil_div, even_pieces, round_up

# The widest build's vector. A tile's rows are padded to it.
VECTOR = 16
# A few registers of this many elements stay in the L1 cache.
TILE = 1024
# A row that is read once is kept whole up to here, since that saves the loop.
LONGEST_ROW_READ_ONCE = 2 * TILE
# Up to here, keeping a row in the L2 cache beats computing it again for each pass.
LONGEST_ROW = 1 << 16
# With a transposed operand a tile is a square of this side, so both directions use whole lines.
SQUARE_SIDE = 64
# Several rows share the instructions that work on one number for each.
WHOLE_ROWS_TILE = 2 * TILE
# Several rows share each update of the columns' totals.
COLUMN_TILE = 4 * TILE
# In a row of more tiles, the last does not matter.
FEW_PIECES = 4
# Less work than this, in elements times instructions, does not pay for waking a thread.
GRAIN = 1 << 16
# A split reduction aims for this many tiles, whatever the number of threads...
PARTS = 64
# ...but each part must be worth its partial results.
SMALLEST_PART = 1 << 15


def tile_for_cpu(work: Workload) -> Tiling:
    geometry = work.geometry
    mode, lane = geometry.mode, geometry.lane
    longest_row = LONGEST_ROW_READ_ONCE if work.single_pass else LONGEST_ROW
    whole_rows = mode == Mode.ROW and not geometry.loops and lane.size <= longest_row
    style = Style(ThreeAddressAssembler, mode, looped=mode != Mode.ELEMENTWISE and not whole_rows)

    widest, most_elements = _bounds(work, whole_rows)
    lanes = min(lane.size, round_up(even_pieces(lane.size, widest), VECTOR))
    if mode == Mode.ELEMENTWISE and not geometry.transposed and min(work.item_sizes) >= 4:
        lanes = _without_ragged_ends(lane.size, widest) or lanes
    # A tile's rows run along a reduced axis in column mode, and along a kept one otherwise.
    outer = geometry.loops if mode == Mode.COLUMN else geometry.rows
    height = outer[0].size if outer else 1
    rows = max(1, min(height, most_elements // round_up(lanes, VECTOR)))

    segments, bands = ceil_div(lane.size, lanes), ceil_div(height, rows)
    kept, reduced = geometry.kept_rows, geometry.reduced_rows
    if mode == Mode.COLUMN:
        tiles, steps = segments * kept, reduced // height * bands
    elif mode == Mode.ROW:
        tiles, steps = kept // height * bands, segments * reduced
    else:
        tiles, steps = kept // height * bands * segments, 1

    splits = 1
    if work.may_split and style.looped:
        worthwhile = steps * lanes * rows // SMALLEST_PART
        splits = max(1, min(PARTS // tiles, worthwhile))
    cost = lanes * rows * (steps // splits) * len(work.code(style).instructions)
    return Tiling(style, lanes, rows, splits, grain=ceil_div(GRAIN, cost))


def _bounds(work: Workload, whole_rows: bool) -> tuple[int, int]:
    """The most lanes, and the most elements, of a tile."""
    geometry = work.geometry
    if geometry.mode == Mode.COLUMN:
        return TILE, COLUMN_TILE
    if geometry.transposed:
        return geometry.lane.size if whole_rows else SQUARE_SIDE, SQUARE_SIDE**2
    if whole_rows:
        return geometry.lane.size, WHOLE_ROWS_TILE
    elements = TILE // 2 if min(work.item_sizes) == 8 else TILE
    return elements, elements


def _without_ragged_ends(length: int, widest: int) -> int | None:
    """A tile of whole vectors is read in place. So a row's odd end is worth a tile of its own."""
    pieces = ceil_div(length, widest)
    if length % VECTOR and length >= TILE // 4 and pieces <= FEW_PIECES:
        return length // pieces // VECTOR * VECTOR
    return None
