"""Puts a kernel's nodes in the order in which a machine runs them."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from .._ir.dtypes import FLOAT, FLOAT32, INT
from .._ir.ops import OPS, REDUCTIONS
from .bytecode import MAX_CONSTANTS, MAX_INSTRUCTIONS, MAX_OPERANDS, Place, is_read_directly
from .kernel import CONSTANTS, Kernel, Node

_DIRECT_OPS = frozenset(op.name for op in OPS.values() if op.direct)
_COMPOUNDS = {op.fuses: op.name for op in OPS.values() if op.fuses}


class Step(NamedTuple):
    """``subject`` is a node; for a store, the store's number."""

    action: str  # compute, store, fold, finish, loop or end
    subject: int = -1


def may_swap_operands(op: str) -> bool:
    """Whether the accumulator machine takes them in whichever order is cheaper."""
    return op in _DIRECT_OPS and OPS[op].commutative


def _uses(kernel: Kernel) -> Counter[int]:
    uses = Counter(arg for node in kernel.nodes for arg in node.args)
    uses.update(store.node for store in kernel.stores)
    return uses


def with_dot_products(kernel: Kernel) -> Kernel:
    """Gives a sum the two factors of its terms, where both vary along it."""
    nodes, uses = list(kernel.nodes), _uses(kernel)
    for position, node in enumerate(nodes):
        if node.op == "sum" and node.type is FLOAT:
            term = nodes[node.args[0]]
            are_two_rows = sum(kernel.wide[arg] for arg in set(term.args)) == 2
            if term.op == "mul" and are_two_rows and uses[node.args[0]] == 1:
                nodes[position] = node._replace(args=term.args)
    return replace(kernel, nodes=tuple(nodes)).pruned(kernel.stores)


def with_compounds(kernel: Kernel) -> Kernel:
    """Joins pairs of ops that one instruction can do. Loads and stores keep their order."""
    nodes, uses = list(kernel.nodes), _uses(kernel)
    for position, node in enumerate(nodes):
        if node.op == "sum" and node.type is FLOAT:
            (term,) = node.args
            if nodes[term].op == "mul" and uses[term] == 1 and kernel.wide[term]:
                nodes[position] = node._replace(args=nodes[term].args)  # a sum of products
        elif len(node.args) == 2 and node.type is not INT:
            orders = [node.args, node.args[::-1]] if OPS[node.op].commutative else [node.args]
            for inner, other in orders:
                compound = _COMPOUNDS.get((nodes[inner].op, node.op))
                if compound and uses[inner] == 1 and kernel.wide[inner] == kernel.wide[position]:
                    nodes[position] = Node(compound, (*nodes[inner].args, other), node.type)
                    break
    return replace(kernel, nodes=tuple(nodes)).pruned(kernel.stores)


def with_widened_loads(kernel: Kernel) -> Kernel:
    """Copies a load to float32 where the accumulator machine could not read it as it is."""

    def is_readable(user: Node, position: int) -> bool:
        load = kernel.nodes[position]
        if (
            load.op != "load"
            or load.type is not FLOAT
            or load.attr.kind in (FLOAT32, Place.POSITION)
        ):
            return True
        return user.op in _DIRECT_OPS and is_read_directly(load.attr.kind)

    nodes: list[Node] = []
    moved: list[int] = []
    for node in kernel.nodes:
        args = [moved[arg] for arg in node.args]
        for number, arg in enumerate(node.args):
            may_be_second = number > 0 or may_swap_operands(node.op)
            if may_be_second and not is_readable(node, arg):
                args[number] = len(nodes)
                nodes.append(Node("copy", (moved[arg],), FLOAT))
        moved.append(len(nodes))
        nodes.append(node._replace(args=tuple(args)))
    stores = tuple(store._replace(node=moved[store.node]) for store in kernel.stores)
    return replace(kernel, nodes=tuple(nodes), stores=stores)


def listing(kernel: Kernel, looped: bool) -> list[Step]:
    """A looped listing walks the reduced axes once for each reduction that waits for another."""
    stores = range(len(kernel.stores))
    if not looped:
        return _block(kernel, range(len(kernel.nodes)), stores, finish=True)

    wide_stores = [number for number in stores if kernel.is_wide(kernel.stores[number].access)]
    stored = [kernel.stores[number].node for number in wide_stores]
    passes = max([*kernel.depth, *(kernel.depth[node] + 1 for node in stored)])
    steps: list[Step] = []
    done: set[int] = set()
    for current in range(1, passes + 1):
        reductions = [
            position
            for position, node in enumerate(kernel.nodes)
            if node.op in REDUCTIONS and kernel.depth[position] == current
        ]
        # Stores wait for the last pass, since one may overwrite what the others read.
        due = wide_stores if current == passes else []
        needed = _needed(kernel, reductions + [kernel.stores[n].node for n in due], done)
        inside = [node for node in needed if kernel.wide[node] or node in reductions]
        steps += _block(kernel, [node for node in needed if node not in inside], ())
        steps += [Step("loop"), *_block(kernel, inside, due), Step("end")]
        steps += [Step("finish", node) for node in reductions]
        done.update(node for node in needed if not kernel.wide[node])
    narrow_stores = [number for number in stores if number not in wide_stores]
    rest = _needed(kernel, [kernel.stores[number].node for number in narrow_stores], done)
    return steps + _block(kernel, rest, narrow_stores)


def fits(kernel: Kernel) -> bool:
    """Into the bytecode's limits, however it is tiled."""
    kernel = kernel.pruned(kernel.stores)
    longest = listing(with_widened_loads(kernel), looped=bool(kernel.reduced))
    constants = sum(node.op in CONSTANTS for node in kernel.nodes)
    reductions = sum(node.op in REDUCTIONS for node in kernel.nodes)
    return (
        len(longest) <= MAX_INSTRUCTIONS
        and len(kernel.accesses) + reductions <= MAX_OPERANDS
        and constants <= MAX_CONSTANTS
    )


def _needed(kernel: Kernel, roots: list[int], done: set[int]) -> list[int]:
    needed: set[int] = set()
    while roots:
        node = roots[-1]
        roots = roots[:-1]
        if node not in needed and node not in done:
            needed.add(node)
            roots += kernel.nodes[node].args
    return sorted(needed)


def _block(
    kernel: Kernel, nodes: Iterable[int], stores: Iterable[int], finish: bool = False
) -> list[Step]:
    """The nodes in order, with each store as early as it may run."""
    computed = [node for node in nodes if kernel.nodes[node].op not in CONSTANTS]
    after: dict[int, list[Step]] = {}
    for number in stores:
        store = kernel.stores[number]
        # A load may be a pointer into its tensor, so it must have no readers left.
        donated = {
            position
            for position, node in enumerate(kernel.nodes)
            if node.op == "load" and node.attr.buffer == store.donor
        }
        waits_for = [
            node
            for node in computed
            if node == store.node or node in donated or donated & set(kernel.nodes[node].args)
        ]
        steps = after.setdefault(max(waits_for, default=-1), [])
        steps.insert(len(steps) if donated else 0, Step("store", number))

    ordered = after.get(-1, [])
    for node in computed:
        if kernel.nodes[node].op in REDUCTIONS:
            ordered.append(Step("fold", node))
            if finish:
                ordered.append(Step("finish", node))
        else:
            ordered.append(Step("compute", node))
        ordered += after.get(node, [])
    return ordered
