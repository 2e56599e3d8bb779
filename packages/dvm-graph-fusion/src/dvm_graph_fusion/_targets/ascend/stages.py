"""Cuts a program's steps into kernels that DVM has room for.

A DVM kernel holds 4096 bytes of bytecode. The builder neither cuts a longer one nor refuses it:
it overruns its buffer. The sizes below are upper bounds, taken from its disassembly.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..._ir.dtypes import BOOL, INT64
from ..._ir.ops import REDUCTIONS
from ..._ir.program import Value

ROOM = 3584
"""What is left after the kernel's header, with a margin."""

_INSTRUCTION = 16


class Input(NamedTuple):
    value: int
    for_product: bool
    """A product reads a tensor in its own way, so it never shares a load with other ops."""


class Stage(NamedTuple):
    inputs: tuple[Input, ...]
    """Arguments, and values that earlier stages stored."""
    computed: tuple[int, ...]
    stored: tuple[int, ...]
    """A value is here once for each output that it is, and at least once if a later stage asks."""


def cut(
    values: Sequence[Value],
    computed: Sequence[int],
    outputs: Sequence[int],
    is_number: Callable[[int], bool],
) -> list[Stage]:
    """``outputs`` may also hold arguments and numbers, which need only be stored."""
    is_computed, copies = set(computed), Counter(outputs)
    last_use = {arg: position for position in computed for arg in values[position].args}

    def stage_of(steps: Sequence[int]) -> Stage:
        inside = [step for step in steps if step in is_computed]
        read = {Input(step, False) for step in steps if step not in is_computed}
        read |= {Input(a, values[s].op == "matmul") for s in inside for a in values[s].args}
        inputs = sorted(one for one in read if one.value not in inside and not is_number(one.value))
        is_carried = {step for step in inside if last_use.get(step, 0) > steps[-1]}
        stored = [step for step in steps for _ in range(max(copies[step], step in is_carried))]
        return Stage(tuple(inputs), tuple(inside), tuple(stored))

    sizes = {step: _step_size(values[step], values, is_number) for step in computed}
    stages: list[Stage] = []
    steps: list[int] = []
    for step in sorted({*computed, *outputs}):
        longer = stage_of([*steps, step])
        moved = [*(one.value for one in longer.inputs), *longer.stored]
        size = sum(map(sizes.__getitem__, longer.computed))
        if steps and size + sum(_transfer_size(values[value]) for value in moved) > ROOM:
            stages.append(stage_of(steps))
            steps = []
        steps.append(step)
    return [*stages, stage_of(steps)]


def _transfer_size(value: Value) -> int:
    """Of a strided load, or of a store and the broadcast that may come before it."""
    return _INSTRUCTION * (2 + len(value.shape)) * (2 if value.dtype in (INT64, BOOL) else 1)


def _step_size(value: Value, values: Sequence[Value], is_number: Callable[[int], bool]) -> int:
    operands = [values[arg] for arg in value.args]
    dtypes = {value.dtype, *(operand.dtype for operand in operands)}
    # A 910B computes int64 as two halves, and bool as float16.
    halves = 2 if INT64 in dtypes else 1
    if value.op in REDUCTIONS:
        count = 8 + 3 * len(value.attr)
    elif value.op in ("matmul", "reshape"):
        count = 16
    elif value.op in ("expand", "cast"):
        count = 1 if dtypes.isdisjoint((BOOL, INT64)) else 6 * halves
    elif halves == 2:
        count = 24
    else:
        count = 6 if BOOL in dtypes or value.op == "pow" else 1 + (value.op == "sub")
    for arg, operand in zip(value.args, operands, strict=True):
        if not is_number(arg) and (operand.op == "expand" or operand.shape != value.shape):
            count += halves * (2 + len(value.shape))  # One broadcast for each run of dims.
    return _INSTRUCTION * count
