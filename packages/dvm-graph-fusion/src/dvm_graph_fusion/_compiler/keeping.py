"""Chooses the values of a program that are stored, and not computed again by each reader."""

from collections import Counter

from .._ir.ops import OPS, REDUCTIONS
from .._ir.program import Program, Value
from .._ir.sizes import product

# A value is computed inline only while its expression stays this small.
MAX_INLINE_VALUES = 48
MAX_INLINE_LOADS = 12
# Storing a shared value and loading it again moves as much memory as two loads.
MAX_REPEATED_LOADS = 2
# A broadcast value is computed again for every element that reads it, if it is this cheap.
MAX_REPEATED_WORK = 3

_LOADS = ("tensor", "matmul", "gather")


def worth_keeping(program: Program, apart: set[int]) -> set[int]:
    """Values to compute once: reductions, large or shared expressions, and broadcast work."""
    values = program.values
    broadcast = {
        arg
        for value in values
        if value.op == "expand" or value.op in OPS
        for arg in value.args
        if product(values[arg].shape) != product(value.shape)
    }
    uses = Counter(arg for value in values for arg in set(value.args))
    stored = {output.value for output in program.outputs}
    kept: set[int] = set()
    inline: list[frozenset[int]] = []
    for position, value in enumerate(values):
        args = () if value.op == "gather" else value.args
        members = frozenset({position}).union(*(inline[arg] for arg in args))
        loaded = [m for m in members if m in stored or values[m].op in _LOADS]
        work = sum(_cost(values[member]) for member in members if member not in stored)
        large = [m for m in loaded if product(values[m].shape) == product(value.shape)]
        if (
            value.op in (*REDUCTIONS, "scatter")
            or position in apart
            or (uses[position] > 1 and len(large) > MAX_REPEATED_LOADS)
            or len(members) > MAX_INLINE_VALUES
            or len(loaded) > MAX_INLINE_LOADS
            or (position in broadcast and work > MAX_REPEATED_WORK and loaded)
        ):
            kept.add(position)
            stored.add(position)
        is_leaf = position in stored or value.op == "matmul"
        inline.append(frozenset({position}) if is_leaf else members)
    return kept


def gathers_apart(values: tuple[Value, ...]) -> set[int]:
    """Those that are stored whole, so that each index is checked, and before any scatter writes."""
    gathers = {position for position, value in enumerate(values) if value.op == "gather"}
    if any(value.op == "scatter" for value in values):
        return gathers
    partly_read: set[int] = set()
    for position, value in reversed(list(enumerate(values))):
        if value.op == "slice" or (position in partly_read and value.op not in REDUCTIONS):
            partly_read.update(value.args)
    return gathers & partly_read


def _cost(value: Value) -> int:
    if value.op not in OPS:
        return 0
    # 64-bit work is done one element at a time.
    is_costly = OPS[value.op].costly or value.dtype.size == 8
    return MAX_REPEATED_WORK + 1 if is_costly else 1
