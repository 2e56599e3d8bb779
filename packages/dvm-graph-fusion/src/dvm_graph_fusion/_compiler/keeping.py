"""Chooses the values of a program that are stored, and not computed again by each reader."""

import math
from collections import Counter
from collections.abc import Sequence

from .._ir.ops import OPS, REDUCTIONS
from .._ir.program import PATCHES, VIEWS, Program, Value
from .._ir.sizes import at_most, product

# A value is computed inline only while its expression stays this small.
MAX_INLINE_VALUES = 48
MAX_INLINE_LOADS = 12
# Storing a shared value and loading it again moves as much memory as two loads.
MAX_REPEATED_LOADS = 2
# A broadcast value is computed again for every element that reads it, if it is this cheap.
MAX_REPEATED_WORK = 3
# Likewise if it loads nothing, as a mask that is made from positions.
MAX_REPEATED_COUNTING = 8

_FREE = (*VIEWS, "constant")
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
        if value.op == "cat" and len(args) <= MAX_INLINE_VALUES:  # Each part has its own loop nest.
            args = (max(args, key=lambda arg: len(inline[arg])),)
        members = frozenset({position}).union(*(inline[arg] for arg in args))
        loaded = [m for m in members if m in stored or values[m].op in _LOADS]
        work = sum(_cost(values[member]) for member in members if member not in stored)
        large = [m for m in loaded if product(values[m].shape) == product(value.shape)]
        most_work = MAX_REPEATED_WORK if loaded else math.inf
        if not loaded and any(values[member].op == "iota" for member in members):
            most_work = MAX_REPEATED_COUNTING
        if (
            value.op in (*REDUCTIONS, *PATCHES)
            or position in apart
            or (uses[position] > 1 and len(large) > MAX_REPEATED_LOADS)
            or sum(values[m].op not in _FREE for m in members) > MAX_INLINE_VALUES
            or len(args) > MAX_INLINE_VALUES
            or len(loaded) > MAX_INLINE_LOADS
            or (position in broadcast and work > most_work)
        ):
            kept.add(position)
            stored.add(position)
        is_leaf = position in stored or value.op == "matmul"
        inline.append(frozenset({position}) if is_leaf else members)
    return kept


def checked_apart(values: tuple[Value, ...]) -> set[int]:
    """Values that are stored whole, so that all their checks are made, and before any scatter."""
    gathers = {position for position, value in enumerate(values) if value.op == "gather"}
    checking = {n for n, value in enumerate(values) if value.op in OPS and _may_fail(values, value)}
    sliced = _read_through(values, [value for value in values if value.op == "slice"])
    # A gather's source is stored whole anyway if it has a gather of its own.
    picked = _read_through(values, [values[position] for position in gathers])
    scatters = any(value.op == "scatter" for value in values)
    return (gathers if scatters else gathers & sliced) | (checking & (sliced | picked))


def _read_through(values: Sequence[Value], readers: Sequence[Value]) -> set[int]:
    """The values of which these may read only a part."""
    found = {reader.args[0] for reader in readers}
    for position in reversed(range(len(values))):
        if position in found and values[position].op not in REDUCTIONS:
            found.update(values[position].args)
    return found


def _may_fail(values: Sequence[Value], value: Value) -> bool:
    last = values[value.args[-1]]
    divides_safely = value.op != "checked_index" and last.op == "constant" and last.number != 0
    return value.may_fail and not divides_safely


def is_computed_where_read(values: Sequence[Value], gather: Value, source: int) -> bool:
    """Whether a gather picks from its source's operands, which saves storing the source."""
    value = values[source]
    while value.op in ("cast", *VIEWS):
        value = values[value.args[0]]
    if value.op not in OPS:
        return values[source].op == "cast" and value.op == "tensor"
    size, picked = product(values[source].shape), product(gather.shape)
    # One element of each row is no more than the row, whatever its length.
    is_one_each = gather.shape[gather.attr[0]] == 1 and gather.args[0] == source
    return is_one_each or at_most(picked, size)


def patched_in_turn(program: Program) -> set[int]:
    """The patches that only a further one reads, so which can be made in its memory."""
    values = program.values
    uses = Counter(arg for value in values for arg in value.args)
    uses.update(output.value for output in program.outputs)
    bases = {value.args[0] for value in values if value.op in PATCHES}
    return {base for base in bases if values[base].op in PATCHES and uses[base] == 1}


def _cost(value: Value) -> int:
    if value.op not in OPS:
        return 0
    # 64-bit work is done one element at a time.
    is_costly = OPS[value.op].costly or value.dtype.size == 8
    return MAX_REPEATED_WORK + 1 if is_costly else 1
