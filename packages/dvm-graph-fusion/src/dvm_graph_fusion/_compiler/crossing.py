"""Joins sums along the rows of a matrix with sums down its columns, as a norm's backward has both.

The joined kernel reduces the columns and holds whole rows, so it reads the matrix once. Each row's
sum becomes an ``ACROSS`` node.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from .._ir.dtypes import BOOL, DTYPES, FLOAT
from .._ir.ops import REDUCTIONS
from .._ir.sizes import Shape, product
from . import addressing
from .addressing import AxisMustSplitError, NotAffineError, along
from .kernel import ACROSS, Access, Kernel, Node, Store
from .node_order import fits


def crossed(kernels: Sequence[Kernel], outputs: Collection[int]) -> list[Kernel] | None:
    """The same work, with each run of such kernels as one; or None, if there is no such run."""
    result: list[Kernel] = []
    start = 0
    while start < len(kernels):
        end = start
        while end < len(kernels) and (_sums_rows(kernels[end]) or _sums_columns(kernels[end])):
            end += 1
        while end > start + 1:
            others = [*kernels[:start], *kernels[end:]]
            needed = {*outputs, *(access.buffer for one in others for access in one.accesses)}
            if joined := _joined(kernels[start:end], needed):
                result.append(joined)
                break
            end -= 1
        else:
            result.append(kernels[start])
        start = max(end, start + 1)
    return result if len(result) < len(kernels) else None


def _is_plain(kernel: Kernel) -> bool:
    return (
        0 < len(kernel.reduced) < len(kernel.sizes)
        and all(node.type is FLOAT for node in kernel.nodes)
        and not any(access.lookup for access in kernel.accesses)
        and not any(store.is_patch for store in kernel.stores)
    )


def _sums_rows(kernel: Kernel) -> bool:
    return (
        kernel.reduced == {len(kernel.sizes) - 1}
        and _is_plain(kernel)
        and all(node.op == "sum" for node in kernel.nodes if node.op in REDUCTIONS)
    )


def _sums_columns(kernel: Kernel) -> bool:
    is_down = kernel.reduced == set(range(len(kernel.sizes) - 1))
    return is_down and _is_plain(kernel) and kernel.single_pass


def _joined(members: Sequence[Kernel], needed: Collection[int]) -> Kernel | None:
    if all(map(_sums_rows, members)) or all(map(_sums_columns, members)):
        return None
    sizes = max((member.sizes for member in members), key=len)
    nodes: dict[Node, int] = {}
    stores: list[Store] = []
    for member in members:
        aligned = _over_axes(member, sizes)
        if aligned is None or not _add(aligned, _sums_rows(member), nodes, stores):
            return None
    kernel = Kernel(sizes, frozenset(range(len(sizes) - 1)), tuple(nodes), ())
    kernel = kernel.pruned(tuple(store for store in stores if store.access.buffer in needed))
    ops = {node.op for node in kernel.nodes}
    is_whole = (
        ACROSS in ops
        and not ops.isdisjoint(REDUCTIONS)
        and all(kernel.wide[n] for n, node in enumerate(kernel.nodes) if node.op == ACROSS)
        # Every lane would write a row's own result.
        and all(len(sizes) - 1 in store.access.axes for store in kernel.stores)
    )
    return kernel if is_whole and kernel.single_pass and fits(kernel) else None


def _over_axes(kernel: Kernel, sizes: Shape) -> Kernel | None:
    """Its nodes and stores, with the rows counted by other axes."""
    if kernel.sizes[-1] != sizes[-1] or product(kernel.sizes) != product(sizes):
        return None
    try:
        index = addressing.reshape(tuple(map(along, range(len(sizes)))), sizes, kernel.sizes, sizes)
    except (AxisMustSplitError, NotAffineError):
        return None
    forms = dict(enumerate(index))
    nodes = [
        node._replace(attr=node.attr.substituted(forms)) if node.op == "load" else node
        for node in kernel.nodes
    ]
    stores = [store._replace(access=store.access.substituted(forms)) for store in kernel.stores]
    return replace(kernel, sizes=sizes, nodes=tuple(nodes), stores=tuple(stores))


def _add(member: Kernel, sums_rows: bool, nodes: dict[Node, int], stores: list[Store]) -> bool:
    """False if it shares no matrix with those before it, or reads their results elsewhere."""
    inherited, shares_matrix = len(nodes), not nodes
    moved: list[int] = []
    for node in member.nodes:
        node = node._replace(args=tuple(moved[arg] for arg in node.args))
        if sums_rows and node.op == "sum":
            node = node._replace(op=ACROSS)
        if node.op != "load":
            moved.append(nodes.setdefault(node, len(nodes)))
            continue
        written = [store for store in stores if store.access.buffer == node.attr.buffer]
        if not written:
            moved.append(nodes.setdefault(node, len(nodes)))
        elif written[0].access == node.attr and len(written) == 1 and _is_a_value(node.attr):
            moved.append(_as_stored(written[0], nodes))
        else:
            return False
        is_matrix = len(node.attr.axes) == len(member.sizes)
        shares_matrix |= is_matrix and (bool(written) or moved[-1] < inherited)
    stores += [store._replace(node=moved[store.node]) for store in member.stores]
    return shares_matrix


def _is_a_value(access: Access) -> bool:
    """And not a part of a value's bits."""
    return access.kind in DTYPES.values()


def _as_stored(store: Store, nodes: dict[Node, int]) -> int:
    if store.access.kind in (FLOAT.dtype, BOOL):
        return store.node
    return nodes.setdefault(Node(f"round_{store.access.kind}", (store.node,), FLOAT), len(nodes))
