"""Keeps all the bits of a narrow float that is only moved or chosen, since it may be packed data.

To widen it and narrow it again would change a NaN.
"""

import math
import struct

from .._ir.dtypes import BFLOAT16, FLOAT, FLOAT16, RAW_BITS, DType
from .kernel import Kernel, Node

LEAST_NORMAL_HALF, LARGEST_HALF = 2.0**-14, 65504.0


def with_raw_moves(kernel: Kernel) -> Kernel:
    nodes, stores = list(kernel.nodes), list(kernel.stores)
    loaded = {node.attr.kind for node in nodes if node.op == "load"}
    for kind in dict.fromkeys(store.access.kind for store in stores):
        if not (isinstance(kind, DType) and kind.is_reduced and kind in loaded):
            continue
        moved, raw = _only_moved(kernel, kind), RAW_BITS[kind.size]
        if not any(nodes[position].op == "load" for position in moved):
            continue
        for position in moved:
            node = nodes[position]
            if node.op == "load":
                nodes[position] = node._replace(attr=node.attr._replace(kind=raw))
            elif node.op == "constant":
                nodes[position] = node._replace(attr=_as_raw(node, kind))
        for number, store in enumerate(stores):
            if store.node in moved:
                stores[number] = store._replace(access=store.access._replace(kind=raw))
    return Kernel(kernel.sizes, kernel.reduced, tuple(nodes), tuple(stores))


def _only_moved(kernel: Kernel, kind: DType) -> set[int]:
    """The loads, constants and choices between them that only stores of that dtype read."""
    nodes = kernel.nodes
    moved, same_when_raw = set(), set()
    for position, node in enumerate(nodes):
        raw = _as_raw(node, kind) if node.op == "constant" else None
        if raw and raw == node.attr:
            same_when_raw.add(position)
        elif raw or node.op == "where" or (node.op == "load" and node.attr.kind is kind):
            moved.add(position)
    moved -= {store.node for store in kernel.stores if store.access.kind is not kind}
    before = None
    while before != len(moved):
        before = len(moved)
        for position, node in enumerate(nodes):
            if not all(arg in moved or arg in same_when_raw for arg in node.args[1:]):
                moved.discard(position)
            computed_with = node.args[:1] if position in moved else node.args  # a choice's mask
            moved -= set(computed_with)
    return moved


def _as_raw(constant: Node, kind: DType) -> str | None:
    """The float32 that a raw load of it would give, where that is simple to say."""
    if constant.type is not FLOAT or kind.size != 2:
        return None
    number = FLOAT.number(constant.attr)
    if number == 0 or (kind is BFLOAT16 and struct.pack("<f", number)[:2] == bytes(2)):
        return str(constant.attr)
    is_ordinary = LEAST_NORMAL_HALF <= abs(number) <= LARGEST_HALF or not math.isfinite(number)
    if kind is FLOAT16 and is_ordinary:
        return repr(struct.unpack("<f", bytes(2) + struct.pack("<e", number))[0])
    return None
