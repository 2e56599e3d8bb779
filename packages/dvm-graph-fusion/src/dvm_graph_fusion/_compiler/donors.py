"""Pairs stores with buffers that their kernel reads once, and that no later one reads."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

from .._ir.dtypes import DType
from .._ir.ops import REDUCTIONS
from .kernel import Access, Kernel


def with_donors(
    kernels: list[Kernel],
    targets: Mapping[int, int],
    dead: Collection[int],
    dtypes: Mapping[int, DType],
) -> list[Kernel]:
    """``targets`` has the argument that an output is copied to. Others take a ``dead`` one."""
    last_reader = {access.buffer: kernel for kernel in kernels for access in kernel.accesses}
    writers = Counter(s.access.buffer for k in kernels for s in k.stores if not s.is_patch)

    def paired(kernel: Kernel) -> Kernel:
        reads = Counter(access.buffer for access in kernel.accesses[len(kernel.stores) :])
        loads = [n.attr for n in kernel.nodes if n.op == "load" and not n.attr.lookup]
        free = [a for a in loads if reads[a.buffer] == 1 and last_reader[a.buffer] is kernel]
        stores = []
        for store in kernel.stores:
            place = store.access
            allowed = {targets[place.buffer]} if place.buffer in targets else dead
            fitting = [
                load
                for load in free
                if load.buffer in allowed
                and load.kind is place.kind is dtypes[load.buffer]
                and _is_read_where_written(kernel, load, place, place.buffer in targets)
            ]
            if fitting and writers[place.buffer] == 1 and not store.is_patch:
                free.remove(fitting[0])
                store = store._replace(donor=fitting[0].buffer)
            stores.append(store)
        return replace(kernel, stores=tuple(stores))

    return [paired(kernel) for kernel in kernels]


def _is_read_where_written(kernel: Kernel, load: Access, place: Access, is_target: bool) -> bool:
    """A reduction's result may overwrite only a target, such as a running mean."""
    axes = frozenset(range(len(kernel.sizes)))
    if kernel.is_wide(place):
        return load.axes == axes
    return is_target and load.axes == axes - kernel.reduced and not _reaches_rows(kernel, load)


def _reaches_rows(kernel: Kernel, load: Access) -> bool:
    """Then other threads than the one that stores need its old value."""
    reached: set[int] = set()
    for position, node in enumerate(kernel.nodes):
        if (node.op == "load" and node.attr == load) or not reached.isdisjoint(node.args):
            if kernel.wide[position] or node.op in REDUCTIONS:
                return True
            reached.add(position)
    return any(store.node in reached and kernel.is_wide(store.access) for store in kernel.stores)
