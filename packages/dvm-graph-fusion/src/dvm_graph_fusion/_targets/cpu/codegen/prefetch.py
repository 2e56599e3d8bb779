"""Asks for memory before a large kernel needs it. The processor's own guesses stop at each page."""

from collections.abc import Iterable

from ...._compiler.bytecode import Mode
from .body import Body, Point
from .graph import Node, Pass, needed
from .memory import Lanes
from .writer import Integer

LINE = 64
BYTES_AHEAD = 2048
BYTES_AHEAD_IN_SQUARES = 256
# In a loop of fewer instructions, the processor runs far enough ahead by itself.
LONG_IN_MEMORY, LONG_IN_CACHES = 3, 16


def prefetch(body: Body, work: Pass, point: Point, lanes: Lanes, row_steps: list[Integer]) -> None:
    """``row_steps`` lead from this row to the next one that the loop will reach."""
    if not body.form.prefetches:
        return
    graph, kernel = body.graph, body.form.kernel
    # Beyond a short row lie the later ones.
    next_rows = [body.writer.most(s, BYTES_AHEAD) if kernel.lanes else s for s in row_steps]
    ahead: dict[int, Integer] = {}
    if len(graph.passes) > 1 and not graph.is_looped:
        # Memory would be idle in the passes that read from the cache, or store nothing.
        if work is graph.passes[0]:
            distance = BYTES_AHEAD if kernel.lanes else 0
            ahead = {store.operand: distance for store in graph.passes[-1].stores}
        elif work is graph.passes[1]:
            ahead = {operand: next_rows[operand] for operand in _loads(graph.roots)}
    elif _is_long(work, LONG_IN_MEMORY if body.form.outgrows_caches else LONG_IN_CACHES):
        for operand in _operands(work):
            ahead[operand] = next_rows[operand] if kernel.mode == Mode.COLUMN else BYTES_AHEAD
    _ask(body, point, lanes, ahead)


def prefetch_in_square(body: Body, point: Point, lanes: Lanes) -> None:
    if body.form.prefetches:
        _ask(body, point, lanes, dict.fromkeys(_operands(body.graph.last), BYTES_AHEAD_IN_SQUARES))


def _is_long(work: Pass, instructions: int) -> bool:
    ops = [node for node in needed(work.roots) if node.action == "compute"]
    return len(ops) >= instructions or any(op.is_function for op in ops)


def _loads(roots: Iterable[Node]) -> list[int]:
    return [node.subject for node in needed(roots) if node.action == "load"]


def _operands(work: Pass) -> list[int]:
    return [*_loads(work.roots), *(store.operand for store in work.stores)]


def _ask(body: Body, point: Point, lanes: Lanes, ahead: dict[int, Integer]) -> None:
    """For each operand, the memory so many bytes on from these lanes."""
    memory, writer = body.memory, body.writer
    has_rows = any(any(outline.strides) for outline in memory.operands)
    for operand, distance in ahead.items():
        outline = memory.operands[operand]
        is_stream = outline.lane_stride == 1 and not (outline.index or memory.is_position(operand))
        is_cached = (has_rows and not any(outline.strides)) or body.form.transposed >> operand & 1
        if is_stream and not is_cached and not lanes.mask:
            start = writer.integer("add", point.starts[operand], distance)
            for line in range(0, memory.item_size(operand) * body.width, LINE):
                first = writer.integer("add", start, line)
                memory.prefetch(writer.pointer(memory.element(operand), first, lanes.first))
