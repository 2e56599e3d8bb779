"""Finds integer arithmetic that only picks some bits of a loaded byte, so that the load can."""

import operator
from collections.abc import Callable, Sequence

from .._ir.dtypes import DTYPES, FLOAT, READINGS, BitField
from .kernel import Node

MOST_STEPS = 8
_BYTES = range(256)


def _wrapping(name: str) -> Callable[[int], int]:
    return BitField(0, 8 * DTYPES[name].size, name != "uint8").of


_ARITHMETIC: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "and": operator.and_,
    "xor": operator.xor,
    "left_shift": lambda a, b: a << min(b, 64),
    "right_shift": operator.rshift,
    "floor_div": operator.floordiv,
    "remainder": operator.mod,
    **{f"to_{name}": _wrapping(name) for name in ("uint8", "int8", "int16", "int32")},
}
_WHOLE_REGISTER = BitField(0, 64, True)


def as_reading(nodes: Sequence[Node], position: int) -> tuple[Node, int] | None:
    """For an integer node: a load that gives it as a float, once the number is added to that."""
    loads: set[Node] = set()

    def for_each_byte(node: Node, steps: int) -> list[int]:
        if node.op == "constant":
            return [int(node.attr)] * len(_BYTES)
        if node.op == "load" and node.attr.kind.size == 1:
            loads.add(node)
            return list(map(_wrapping(node.attr.kind.name), _BYTES))
        if node.op not in _ARITHMETIC or node.type is FLOAT or not steps:
            raise ValueError
        if nodes[node.args[0]].type is not node.type:
            raise ValueError
        operands = [for_each_byte(nodes[arg], steps - 1) for arg in node.args]
        return [_WHOLE_REGISTER.of(n) for n in map(_ARITHMETIC[node.op], *operands)]

    try:
        numbers = for_each_byte(nodes[position], MOST_STEPS)
    except (ValueError, ZeroDivisionError):
        return None
    # Numbers of this size are exact in the 16-bit floats too.
    if len(loads) != 1 or max(map(abs, numbers)) > len(_BYTES):
        return None
    for kind, field in READINGS.items():
        if all(numbers[byte] == field.of(byte) + numbers[0] for byte in _BYTES):
            return Node("load", (), FLOAT, loads.pop().attr._replace(kind=kind)), numbers[0]
    return None
